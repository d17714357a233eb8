"""The error that names a mistake in what the user supplied."""


class InputError(ValueError):
    """A bad argument or file. The command line prints its message as one line."""
