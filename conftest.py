import sys
from pathlib import Path

# Last, since our kernels/ would otherwise hide the `kernels` package that transformers imports.
sys.path.append(str(Path(__file__).parent))
