"""Targeted transfer attacks on image classifiers."""

from advfast.models.classifier import Classifier
from advfast.transfer.attack import Attack
from advfast.transfer.evaluate import evaluate
from advfast.transfer.export import export
from advfast.transfer.generate import generate
from advfast.transfer.iterative import Iterative
from advfast.transfer.published import import_checkpoint
from advfast.transfer.results import Evaluation
from advfast.transfer.summary import paired_test, summarise
from advfast.transfer.train import train

__all__ = [
    "Attack",
    "Classifier",
    "Evaluation",
    "Iterative",
    "evaluate",
    "export",
    "generate",
    "import_checkpoint",
    "paired_test",
    "summarise",
    "train",
]
