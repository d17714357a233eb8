"""The audit: one robust accuracy, from a cascade of attacks."""

from advfast.robustness.auditing import audit
from advfast.robustness.results import Audit, read_audit

__all__ = ["Audit", "audit", "read_audit"]
