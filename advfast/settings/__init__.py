"""Every setting, declared once. Python's keywords, the CLI's options and studies derive from these.

Nothing here imports torch, so that `--help` and a mistyped option answer at once.
"""
