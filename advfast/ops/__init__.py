"""Fused ops with gradients, for CPU and CUDA tensors."""

from advfast.ops.cosine_loss import cosine_loss
from advfast.ops.dispatch import backend_for, use_backend
from advfast.ops.projected_step import projected_step
from advfast.ops.sample_views import sample_views
from advfast.ops.sic_views import sic_views
from advfast.ops.smooth_project import smooth_project

__all__ = [
    "backend_for",
    "cosine_loss",
    "projected_step",
    "sample_views",
    "sic_views",
    "smooth_project",
    "use_backend",
]
