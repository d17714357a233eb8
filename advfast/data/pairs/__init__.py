"""Labelled image-text pairs, split for cross-modal retrieval. docs/pairs.md has the layouts."""

from advfast.data.pairs.dataset import Pairs, load_pairs

__all__ = ["Pairs", "load_pairs"]
