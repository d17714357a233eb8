"""The demonstrations: train, attack and report with no data from the user."""

from pathlib import Path

import torch

from advfast.data.classes import class_name
from advfast.data.folder import ImageFolder
from advfast.data.loader import load_batches
from advfast.data.samples import write_pair_samples, write_transfer_samples
from advfast.models.classifier import FrozenClassifier
from advfast.models.loading import load_timm
from advfast.pictures import save_examples
from advfast.report.retrieval import retrieval_table
from advfast.report.transfer import transfer_table
from advfast.retrieval import crossmodal
from advfast.retrieval.crossmodal.attack_folder import PICTURE
from advfast.training.run import check_empty
from advfast.transfer import evaluate, train


def transfer_demo(out: Path, minutes: float = 2.5) -> str:
    """Fill the new folder `out`, and return the text to show."""
    check_empty(out)
    # Both are fetched first, so that a failed download does not waste the training.
    surrogate, victim = load_timm("resnet50"), load_timm("densenet121")
    training, held_out = out / "training", out / "evaluation"
    write_transfer_samples(training, held_out)
    attack = train(
        "cbla", data=training, target="peacock", surrogate=surrogate, out=out / "run",
        minutes=minutes,
    )  # fmt: skip
    (result,) = evaluate(attack, data=held_out, victims=[surrogate, victim], out=attack.folder)

    folder = ImageFolder(held_out)
    (pixels,) = load_batches(folder.read, [range(0, len(folder), 12)], attack.size)
    clean = pixels / 255
    adversarial = attack(clean)
    judge = FrozenClassifier(victim, torch.device("cpu"))
    before, after = (
        [class_name(index, judge.classes) for index in judge(images).argmax(1).tolist()]
        for images in (clean, adversarial)
    )
    save_examples(out / "examples.png", clean, adversarial, before, after)
    return (
        f"{transfer_table(result)}\n\n"
        f"The {len(folder)} images are crops of four photos that training never saw, so the"
        " intervals are too narrow.\n"
        f"Picture, with {judge.name}'s predictions: {out / 'examples.png'}"
    )


def retrieval_demo(out: Path, minutes: float = 1.0) -> str:
    """Fill the new folder `out`, and return the text to show."""
    check_empty(out)
    data = write_pair_samples(out / "pairs")
    model = crossmodal.train("cmhh", data=data, out=out / "model", backbone="resnet18")
    result = crossmodal.attack(
        "regenet,pgd", model, data=data, out=out / "attack", words=3, minutes=minutes,
        iterations=(1, 3, 10),
    )  # fmt: skip
    return (
        f"{retrieval_table(result)}\n\n"
        "This data is generated: each class is crops of one photo, with captions drawn from word"
        " lists, so clean MAP is far higher than on real data.\n"
        f"Picture: {out / 'attack' / PICTURE}"
    )
