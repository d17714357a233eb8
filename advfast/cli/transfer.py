"""`advfast train`, `generate` and `evaluate`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from advfast.cli import options as o
from advfast.cli.options import fraction, given, option

_MODEL = "timm name, or NAME=FILE for local weights"


def train(
    method: Annotated[str, typer.Argument(help="cbla")],
    data: o.Data,
    target: Annotated[str, option("Class index, wnid or name.")],
    out: Annotated[Path, option("Folder for the run.")],
    surrogate: Annotated[str, option(f"A {_MODEL}.")] = "resnet50",
    recipe: Annotated[str, option("paper (15 epochs) or fast (10 minutes).")] = "paper",
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    seed: o.Seed = 0,
    eps: Annotated[str | None, option("Budget in training, such as 10/255.")] = None,
    loss: Annotated[str | None, option("cosine, ce or logit.")] = None,
    views: Annotated[str | None, option("sic (three views) or none.")] = None,
    strength: Annotated[float | None, option("Of the colour jitter; 1 is TTP's.")] = None,
    crop: Annotated[float | None, option("Least area that the appearance view keeps.")] = None,
    fade: Annotated[float | None, option("Contrast of the images as training starts.")] = None,
    generator: Annotated[str | None, option("unet or resnet.")] = None,
    width: Annotated[int | None, option("Channels in the generator's first layer.")] = None,
    batch_size: o.BatchSize = None,
    lr: Annotated[float | None, option("Learning rate.")] = None,
    device: o.Device = None,
    precision: o.Precision = "auto",
) -> None:
    """Train a generator against a surrogate. Unset options come from the recipe."""
    changes = given(
        eps=None if eps is None else fraction(eps), loss=loss, views=views, strength=strength,
        crop=crop, fade=fade, generator=generator, width=width, batch_size=batch_size, lr=lr,
    )  # fmt: skip
    from advfast import transfer

    attack = transfer.train(
        method, data=data, target=target, out=out, surrogate=surrogate, recipe=recipe,
        epochs=epochs, steps=steps, minutes=minutes, seed=seed, device=device, precision=precision,
        **changes,
    )  # fmt: skip
    print(f"saved {attack.method}, recipe {attack.recipe}, target {attack.target} in {out}")


def generate(
    run: Annotated[Path, typer.Argument(help="A finished run.")],
    data: o.Data,
    out: Annotated[Path, option("Folder for the PNG files.")],
    eps: o.Eps = "16/255",
    clean_out: Annotated[Path | None, option("Also save the preprocessed images here.")] = None,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
) -> None:
    """Write adversarial PNGs that hold the budget exactly."""
    budget = fraction(eps)
    from advfast import transfer

    paths = transfer.generate(
        run, data=data, out=out, eps=budget, clean_out=clean_out, batch_size=batch_size,
        device=device,
    )  # fmt: skip
    print(f"wrote {len(paths)} images to {out}")


def evaluate(
    runs: Annotated[list[Path], typer.Argument(help="Finished runs.")],
    data: o.Data,
    victims: Annotated[str, option(f"Separated by commas, each a {_MODEL}.")],
    eps: o.Eps = "16/255",
    labels: Annotated[Path | None, option("Label CSV. [default: the one in --data]")] = None,
    saved: Annotated[Path | None, option("Score the PNGs that generate wrote here.")] = None,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Print clean accuracy and attack success rate for each victim."""
    budget = fraction(eps)
    from advfast import transfer
    from advfast.report.tables import transfer_table

    results = transfer.evaluate(
        *runs, data=data, victims=victims, eps=budget, labels=labels, saved=saved,
        batch_size=batch_size, device=device,
    )  # fmt: skip
    if as_json:
        print(json.dumps([result.as_dict() for result in results], indent=2))
    else:
        print("\n\n".join(map(transfer_table, results)))
