"""Time and peak memory on this machine, beside plain PyTorch. Nothing is downloaded."""

from advfast.bench.attacks import generate, iterative
from advfast.bench.case import Case
from advfast.bench.hamming import mean_average_precision, search
from advfast.bench.models import freeze
from advfast.bench.ops import copy, cosine_loss, projected_step, sic_views, smooth_project
from advfast.bench.processes import compare
from advfast.bench.regenet import regenet_queries, regenet_step
from advfast.bench.timing import Timing, alternate, environment, measure
from advfast.bench.training import step

__all__ = [
    "Case",
    "Timing",
    "alternate",
    "compare",
    "copy",
    "cosine_loss",
    "environment",
    "freeze",
    "generate",
    "iterative",
    "mean_average_precision",
    "measure",
    "projected_step",
    "regenet_queries",
    "regenet_step",
    "search",
    "sic_views",
    "smooth_project",
    "step",
]
