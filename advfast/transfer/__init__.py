"""Targeted transfer attacks on image classifiers."""

from advfast.models.classifier import Classifier
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.attacks.published import import_checkpoint
from advfast.transfer.attacks.trained import Attack
from advfast.transfer.evaluation.evaluate import evaluate
from advfast.transfer.evaluation.results import Evaluation
from advfast.transfer.evaluation.summary import paired_test, summarise
from advfast.transfer.export import export
from advfast.transfer.generate import generate
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.train import train

__all__ = [
    "Attack",
    "Classifier",
    "Evaluation",
    "GeneratorMethod",
    "Iterative",
    "evaluate",
    "export",
    "generate",
    "import_checkpoint",
    "paired_test",
    "summarise",
    "train",
]
