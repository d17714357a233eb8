"""Your own one-channel model and Dataset, through to the HTML report."""

from pathlib import Path

from torch import nn
from torch.utils.data import Dataset

from advfast.report.page import report
from advfast.transfer import Classifier, Evaluation, evaluate, train


def main(
    model: nn.Module, training: Dataset, held_out: Dataset, out: Path, steps: int = 2000
) -> list[Evaluation]:
    """Samples are (image in [0, 1], label). Give `mean` and `std` if the model needs them."""
    mine = Classifier(model, name="mine")
    attack = train(
        "cbla", data=training, target=None, surrogate=mine, eps=0.3, steps=steps,
        out=out / "generator",
    )  # fmt: skip
    results = evaluate(
        attack, "noise", "mim", data=held_out, victims=mine, iterations=40, eps=0.3,
        defences="bit-red=2", out=out,
    )  # fmt: skip
    report(out, out=out / "report.html")
    return results
