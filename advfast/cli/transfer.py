"""`advfast train` and `import`."""

from pathlib import Path
from typing import Annotated

import typer

from advfast.cli import options as o
from advfast.cli.options import given, option
from advfast.eps import parse_eps

MODEL = "timm or Hugging Face name, or NAME=FILE for local weights"
PREPROCESSING = "A model may end in @size=32@mean=0.5@std=0.2,0.2,0.3."
TARGET = "Class index, wnid or name; none for an untargeted attack."


def train(
    method: Annotated[str, typer.Argument(help="cbla, gap, cda, ttp, m3d or pattern")],
    data: o.Data,
    target: Annotated[str, option(f"{TARGET} Several, by commas, share one generator.")],
    out: Annotated[Path, option("Folder for the run. An unfinished one is resumed.")],
    surrogate: Annotated[
        str, option(f"A {MODEL}; or several, by commas. {PREPROCESSING}")
    ] = "resnet50",
    recipe: Annotated[str, option("paper (15 epochs) or fast (10 minutes).")] = "paper",
    target_data: Annotated[
        Path | None, option("Target-class images: for ttp and m3d, or to start fast from.")
    ] = None,
    max_images: Annotated[int | None, option("Train on a seeded subset of this size.")] = None,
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
    generator: Annotated[str | None, option("unet, resnet or shallow.")] = None,
    width: Annotated[int | None, option("Channels in the generator's first layer.")] = None,
    batch_size: o.BatchSize = None,
    accumulate: o.Accumulate = 1,
    checkpoint_every: o.CheckpointEvery = None,
    snapshots: o.Snapshots = False,
    lr: Annotated[float | None, option("Learning rate.")] = None,
    device: o.Device = None,
    precision: o.Precision = "auto",
    decoder: o.Decoder = "auto",
) -> None:
    """Train a generator against a surrogate. Unset options come from the recipe."""
    changes = given(
        eps=None if eps is None else parse_eps(eps), loss=loss, views=views, strength=strength,
        crop=crop, fade=fade, generator=generator, width=width, batch_size=batch_size, lr=lr,
    )  # fmt: skip
    from advfast import transfer
    from advfast.transfer.targets import listing

    attack = transfer.train(
        method, data=data, target=target, out=out, surrogate=surrogate, recipe=recipe,
        epochs=epochs, steps=steps, minutes=minutes, seed=seed, device=device, precision=precision,
        target_data=target_data, max_images=max_images, accumulate=accumulate, snapshots=snapshots,
        decoder=decoder, **given(checkpoint_every=checkpoint_every), **changes,
    )  # fmt: skip
    print(
        f"saved {attack.method}, recipe {attack.recipe}, target {listing(attack.targets)} in {out}"
    )


def import_checkpoint(
    method: Annotated[str, typer.Argument(help="ttp, m3d or cda")],
    file: Annotated[Path, typer.Argument(help="The generator that its authors published.")],
    target: Annotated[str, option(TARGET)],
    surrogate: Annotated[str, option(f"What it was trained against: a {MODEL}.")],
    out: Annotated[Path, option("Folder for the run.")],
) -> None:
    """Turn a published checkpoint into a run."""
    from advfast import transfer

    attack = transfer.import_checkpoint(method, file, target=target, surrogate=surrogate, out=out)
    print(f"saved {attack.method}, target {attack.target} in {out}")
