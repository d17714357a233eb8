"""NIPS 2017 with its own target for each image, for iterative attacks and for one generator.

python examples/nips_targets.py nips2017 photos
"""

import typer

from advfast.data.sources import open_images
from advfast.report.transfer import evaluation_text
from advfast.transfer import evaluate, train


def main(nips: str, photos: str, out: str = "runs/nips", minutes: float = 60, images: int = 100):
    """`nips` holds the images and their CSV. A generator learns each target that they have."""
    data = open_images(nips, max_images=images)
    classes = sorted(set(data.targets(1000, "TargetClass")))
    attack = train("cbla", data=photos, target=classes, minutes=minutes, out=out)
    results = evaluate(
        attack, "mim", "dim", data=data, targets="TargetClass", iterations=20,
        victims="resnet50,densenet121", out=out,
    )  # fmt: skip
    print(evaluation_text(results))
    return results


if __name__ == "__main__":
    typer.run(main)
