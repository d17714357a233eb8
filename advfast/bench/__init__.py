"""Time and peak memory on this machine, beside plain PyTorch. Nothing is downloaded."""

from advfast.bench.case import Case
from advfast.bench.hamming import mean_average_precision, search
from advfast.bench.models import freeze
from advfast.bench.ops import copy, cosine_loss, projected_step, sic_views, smooth_project
from advfast.bench.timing import Timing, environment, measure
from advfast.bench.training import step

__all__ = [
    "Case",
    "Timing",
    "copy",
    "cosine_loss",
    "environment",
    "freeze",
    "mean_average_precision",
    "measure",
    "projected_step",
    "search",
    "sic_views",
    "smooth_project",
    "step",
]
