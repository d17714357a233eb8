"""Cross-modal hashing: train a model, attack it, and measure the damage."""

from advfast.retrieval.crossmodal.evaluate import attack
from advfast.retrieval.crossmodal.hashing import HashingModel, train
from advfast.retrieval.crossmodal.regenet import ReGeNet
from advfast.retrieval.crossmodal.target import Encoders, Target

__all__ = ["Encoders", "HashingModel", "ReGeNet", "Target", "attack", "train"]
