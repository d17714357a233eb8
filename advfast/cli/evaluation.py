"""`advfast generate`, `export` and `evaluate`."""

import json
import warnings
from pathlib import Path
from typing import Annotated

import typer

from advfast.cli import options as o
from advfast.cli.options import option
from advfast.cli.transfer import MODEL, PREPROCESSING, TARGET
from advfast.eps import parse_eps

_UNTRAINED = "or mim, dim, noise or clean, which need no training"
Target = Annotated[
    str | None, option(f"Among a run's targets, or for methods that need no training. {TARGET}")
]
Surrogate = Annotated[
    str | None, option("For mim and dim. [default: the first run's, or resnet50]")
]
Skip = Annotated[bool, option("Leave out images that cannot be read.", "--skip-unreadable")]
Iterations = Annotated[int | None, option("Of mim and dim; 20 is quick. [default: 300]")]


def generate(
    run: Annotated[Path, typer.Argument(help=f"A finished run; {_UNTRAINED}.")],
    data: o.Data,
    out: Annotated[Path, option("Folder for the PNG files. An unfinished one is resumed.")],
    eps: o.Eps = "16/255",
    clean_out: Annotated[Path | None, option("Also save the preprocessed images here.")] = None,
    labels: Annotated[
        Path | None, option("Label file, for untargeted mim and dim. [default: the CSV in --data]")
    ] = None,
    skip_unreadable: Skip = False,
    target: Target = None,
    surrogate: Surrogate = None,
    iterations: Iterations = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
) -> None:
    """Write adversarial PNGs that hold the budget exactly."""
    budget = parse_eps(eps)
    from advfast import transfer

    paths = transfer.generate(
        run, data=data, out=out, eps=budget, clean_out=clean_out, target=target,
        surrogate=surrogate, iterations=iterations, seed=seed, batch_size=batch_size, device=device,
        labels=labels, skip_unreadable=skip_unreadable,
    )  # fmt: skip
    print(f"wrote {len(paths)} images to {out}")


def export(
    run: Annotated[Path, typer.Argument(help="A finished run.")],
    out: Annotated[Path, option("A new .pt2 file.")],
    eps: o.Eps = "16/255",
    size: Annotated[int | None, option("Side of its images. [default: the run's]")] = None,
    target: Annotated[str | None, option("One of the run's targets, if it has several.")] = None,
) -> None:
    """Save a generator as a torch.export program, which runs without advfast."""
    budget = parse_eps(eps)
    from advfast import transfer

    print(f"wrote {transfer.export(run, out, eps=budget, size=size, target=target)}")


def evaluate(
    runs: Annotated[list[Path], typer.Argument(help=f"Finished runs; {_UNTRAINED}.")],
    data: o.Data,
    victims: Annotated[str, option(f"Separated by commas, each a {MODEL}. {PREPROCESSING}")],
    eps: Annotated[str, option("Largest change of a pixel; or several, by commas.")] = "16/255",
    defences: Annotated[str, option("Any of jpeg,bit-red,fd,rp,nrp=FILE.")] = "",
    adapt: Annotated[bool, option("Let mim and dim attack through them.", "--adapt")] = False,
    quality: Annotated[bool, option("Add SSIM, LPIPS and L2.", "--quality")] = False,
    labels: Annotated[Path | None, option("Label CSV. [default: the one in --data]")] = None,
    saved: Annotated[Path | None, option("Score the PNGs that generate wrote here.")] = None,
    skip_unreadable: Skip = False,
    check_accuracy: Annotated[
        bool, option("Refuse a victim that is near chance, or fits other labels or preprocessing.")
    ] = True,
    max_images: Annotated[int | None, option("Score a seeded subset of this size.")] = None,
    target: Target = None,
    surrogate: Surrogate = None,
    iterations: Iterations = None,
    seed: o.Seed = 0,
    batch_size: o.BatchSize = None,
    device: o.Device = None,
    precision: Annotated[str, option("Of the victims: fp32, or bf16 for speed.")] = "fp32",
    out: Annotated[Path | None, option("Keep the results here. [default: with the runs]")] = None,
    as_json: o.Json = False,
) -> None:
    """Print clean accuracy and attack success rate for each victim, and keep them for `report`."""
    budgets = [parse_eps(part) for part in eps.split(",")]
    from advfast import transfer
    from advfast.report.transfer import evaluation_text
    from advfast.training import ranks
    from advfast.training.run import WEIGHTS
    from advfast.transfer.evaluation.store import store

    results = transfer.evaluate(
        *runs, data=data, victims=victims, eps=budgets, defences=defences, adapt=adapt,
        quality=quality, labels=labels, saved=saved, max_images=max_images,
        surrogate=surrogate, iterations=iterations, seed=seed, batch_size=batch_size,
        device=device, precision=precision, skip_unreadable=skip_unreadable,
        check_accuracy=check_accuracy, **o.given(target=target),
    )  # fmt: skip
    if not ranks.is_first():
        return
    if as_json:
        print(json.dumps([result.as_dict() for result in results], indent=2))
    else:
        print(evaluation_text(results))

    trained = [run for run in runs if (run / WEIGHTS).exists()]
    if out:
        for result in results:
            store(out, result)
    elif trained and not saved:  # saved images may come from anywhere
        try:
            for result in results:
                store(Path(result.run) if Path(result.run) in trained else trained[0], result)
        except OSError as error:
            warnings.warn(f"the results are not kept for a report: {error}", stacklevel=1)
