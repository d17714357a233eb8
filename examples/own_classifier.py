"""Measure the robustness of your own classifier, with its own size and normalisation.

    python examples/own_classifier.py weights.pt photos held-out

`weights.pt` is a state dict of `small_cnn`; put your own model in its place. `photos` needs no
labels, and `held-out` has a folder for each class, in the order of the model's outputs.
"""

from pathlib import Path

import torch
import typer
from torch import nn

from advfast.transfer import Classifier, Evaluation, evaluate, train

SIZE, MEAN, STD = 32, (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)


def small_cnn(classes: int = 10) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes),
    )  # fmt: skip


def main(
    weights: Path, photos: Path, held_out: Path, out: Path = Path("runs/mine"), steps: int = 2000
) -> list[Evaluation]:
    model = small_cnn()
    model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    mine = Classifier(model, size=SIZE, mean=MEAN, std=STD, name="mine")

    # With no target, the generator learns to cause any mistake.
    attack = train("cbla", data=photos, target=None, surrogate=mine, steps=steps, out=out)
    # Noise is the control. An iterative attack is usually the stronger on a model that it can see.
    results = evaluate(
        attack, "noise", "mim", data=held_out, victims=mine, surrogate=mine, iterations=20,
        eps=[4 / 255, 16 / 255],
    )  # fmt: skip
    for result in results:
        (victim,) = result.victims
        print(
            f"{result.method:6} at {255 * result.eps:2.0f}/255: accuracy"
            f" {victim.clean_accuracy.value:.1%} clean, {victim.accuracy.value:.1%} attacked"
        )
    return results


if __name__ == "__main__":
    typer.run(main)
