"""Budgets as people type them."""

from advfast.errors import InputError


def parse_eps(text: str) -> float:
    """A number such as 0.03 or 16/255."""
    top, slash, bottom = text.partition("/")
    try:
        return float(top) / (float(bottom) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"eps must be a number such as 16/255 or 0.03, not {text!r}") from None


def check_eps(eps: float) -> None:
    if eps > 1:
        raise InputError(f"eps is {eps:g}, but images lie in [0, 1]: did you mean {eps:g}/255?")
    if not eps >= 0:
        raise InputError(f"eps must lie in [0, 1], not {eps}")
