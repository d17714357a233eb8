"""Cross-modal retrieval: train a model or bring your own, attack it, and measure the damage."""

from advfast.retrieval.crossmodal.encoders import Encoders
from advfast.retrieval.crossmodal.evaluate import attack, evaluate
from advfast.retrieval.crossmodal.generate import generate
from advfast.retrieval.crossmodal.generators import ReGeNet
from advfast.retrieval.crossmodal.hashing import HashingModel
from advfast.retrieval.crossmodal.target import Target
from advfast.retrieval.crossmodal.training import train

__all__ = [
    "Encoders",
    "HashingModel",
    "ReGeNet",
    "Target",
    "attack",
    "evaluate",
    "generate",
    "train",
]
