"""Measure adversarial robustness with generative attacks, on fused kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advfast.engine.frozen import freeze
    from advfast.engine.fused import fused
    from advfast.robustness import audit

__all__ = ["audit", "freeze", "fused"]
_HOMES = {"audit": "robustness", "freeze": "engine.frozen", "fused": "engine.fused"}


def __getattr__(name: str) -> Any:
    """Imports torch late, so that `advfast --help` answers at once."""
    if name in __all__:
        return getattr(import_module(f"advfast.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'advfast' has no attribute {name!r}")
