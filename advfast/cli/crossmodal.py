"""`advfast retrieval train` and `attack`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from advfast.cli import options as o
from advfast.cli.options import given, option
from advfast.eps import parse_eps
from advfast.errors import InputError

PairData = Annotated[Path, option("Image-text pairs: a CSV, a .mat or .npz file, or a folder.")]


def train(
    method: Annotated[str, typer.Argument(help="dcmh or cmhh")],
    data: PairData,
    out: Annotated[Path, option("Folder for the model. An unfinished one is resumed.")],
    bits: Annotated[int, option("Code length.")] = 32,
    backbone: Annotated[str, option("A timm name, or NAME=FILE for local weights.")] = "resnet50",
    fine_tune: Annotated[bool, option("Train the backbone too.", "--fine-tune")] = False,
    split: Annotated[str | None, option("flickr25k, nuswide or QUERY,TRAIN[,DATABASE].")] = None,
    split_seed: Annotated[int, option("Seed of the split.")] = 0,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    batch_size: o.BatchSize = None,
    accumulate: o.Accumulate = 1,
    checkpoint_every: o.CheckpointEvery = None,
    snapshots: o.Snapshots = False,
    seed: o.Seed = 0,
    device: o.Device = None,
    precision: o.Precision = "auto",
    decoder: o.Decoder = "auto",
) -> None:
    """Train a cross-modal hashing model, by default for 100 epochs."""
    from advfast.retrieval import crossmodal

    model = crossmodal.train(
        method, data=data, out=out, bits=bits, backbone=backbone, fine_tune=fine_tune, split=split,
        split_seed=split_seed, epochs=epochs, steps=steps, minutes=minutes, seed=seed,
        device=device, precision=precision, accumulate=accumulate, snapshots=snapshots,
        decoder=decoder, **given(batch_size=batch_size, checkpoint_every=checkpoint_every),
    )  # fmt: skip
    print(f"saved {model.encoders.name} in {out}")


def attack(
    methods: Annotated[
        str, typer.Argument(help="regenet, cmla, dacm or pgd; or several, by commas")
    ],
    model: Annotated[Path, typer.Argument(help="A trained hashing model.")],
    data: PairData,
    out: Annotated[Path, option("Folder for the run. An unfinished one is resumed.")],
    eps: Annotated[str, option("Largest change of a pixel or an image feature.")] = "8/255",
    text_eps: Annotated[str, option("Largest change of a text's entry.")] = "0.05",
    words: Annotated[int | None, option("Instead, add or remove at most so many words.")] = None,
    modalities: Annotated[str, option("The queries to attack.")] = "image,text",
    query_labels: Annotated[str, option("Where the attack gets labels.")] = "given,inferred",
    iterations: Annotated[str, option("Counts at which baselines are scored.")] = "1,10,100",
    max_queries: Annotated[int | None, option("Attack only so many queries.")] = None,
    generator: Annotated[Path | None, option("Use this earlier run's ReGeNet.")] = None,
    threshold: Annotated[float | None, option("A bit is set above this. [default: 0]")] = None,
    epochs: o.Epochs = None,
    steps: o.Steps = None,
    minutes: o.Minutes = None,
    label_network: Annotated[bool | None, option("Guide the generators by a decoy label.")] = None,
    gcn: Annotated[bool | None, option("Train with the GCN.")] = None,
    decoys: Annotated[int | None, option("Classes that queries are steered to.")] = None,
    width: Annotated[int | None, option("Channels of the image generator.")] = None,
    depth: Annotated[int | None, option("Its residual blocks.")] = None,
    batch_size: o.BatchSize = None,
    accumulate: o.Accumulate = 1,
    checkpoint_every: o.CheckpointEvery = None,
    snapshots: o.Snapshots = False,
    seed: o.Seed = 0,
    device: o.Device = None,
    precision: o.Precision = "auto",
    decoder: o.Decoder = "auto",
    as_json: o.Json = False,
) -> None:
    """Attack a model's queries, and print MAP, PER and time. ReGeNet trains first: 50 epochs."""
    budgets = parse_eps(eps), parse_eps(text_eps)
    try:
        counts = [int(count) for count in iterations.split(",")]
    except ValueError:
        raise InputError(f"iterations must be like 1,10,100, not {iterations!r}") from None
    settings = given(
        label_network=label_network, gcn=gcn, decoys=decoys, width=width, depth=depth,
        batch_size=batch_size,
    )  # fmt: skip
    from advfast.report.retrieval import retrieval_table, save_top_results
    from advfast.retrieval import crossmodal
    from advfast.training import ranks

    result = crossmodal.attack(
        methods, model, data=data, out=out, eps=budgets[0], text_eps=budgets[1], words=words,
        modalities=modalities, query_labels=query_labels, iterations=counts,
        max_queries=max_queries, generator=generator, epochs=epochs, steps=steps, minutes=minutes,
        seed=seed, device=device, precision=precision, accumulate=accumulate, snapshots=snapshots,
        decoder=decoder, threshold=threshold, **given(checkpoint_every=checkpoint_every),
        **settings,
    )  # fmt: skip
    print(json.dumps(result.as_dict(), indent=2) if as_json else retrieval_table(result))
    if ranks.is_first():
        save_top_results(out / "top-results.png", result)
