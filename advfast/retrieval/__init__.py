"""Hamming search and the metrics of hashing retrieval."""

from advfast.retrieval.index import HammingIndex
from advfast.retrieval.metrics import (
    average_precision,
    chance_map,
    mean_average_precision,
    precision_recall_at_k,
    precision_recall_by_radius,
)
from advfast.retrieval.packing import pack_codes

__all__ = [
    "HammingIndex",
    "average_precision",
    "chance_map",
    "mean_average_precision",
    "pack_codes",
    "precision_recall_at_k",
    "precision_recall_by_radius",
]
