"""`python -m advfast`, and so `torchrun -m advfast`."""

from advfast.cli import main

main()
