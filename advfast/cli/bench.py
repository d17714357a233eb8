"""`advfast bench`."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from advfast.cli import options as o
from advfast.cli.options import given, option
from advfast.errors import InputError

_CASES = (
    "ops (the default), or one of smooth_project, sic_views, cosine_loss, projected_step and copy;"
    " freeze; mim, dim, logit, cfm or s4st; generate; regenet; map; search; or a method of"
    " `advfast train`, for its step."
)


def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[CASE]...", help=_CASES)] = None,
    only: Annotated[str | None, option("Contenders to run, such as advfast,eager.")] = None,
    surrogate: Annotated[str | None, option("[default: resnet50; for regenet, resnet18]")] = None,
    recipe: Annotated[str | None, option("paper (the default) or fast.")] = None,
    batch_size: Annotated[int | None, option("Images or rows of logits in a call.")] = None,
    size: Annotated[int | None, option("Side of the images.")] = None,
    iterations: Annotated[int | None, option("Steps of an iterative attack.")] = None,
    classes: Annotated[int | None, option("Of cosine_loss.")] = None,
    queries: Annotated[int | None, option("Of map and search.")] = None,
    database: Annotated[int | None, option("Their stored codes.")] = None,
    bits: Annotated[int | None, option("Their code length.")] = None,
    k: Annotated[int | None, option("Items that search returns.", "--k", "-k")] = None,
    seconds: Annotated[float, option("Time each contender for so long.")] = 1.0,
    processes: Annotated[int, option("Fresh processes that repeat a case; 0 uses this one.")] = 3,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """Measure time and peak memory on this machine, beside eager PyTorch and torch.compile."""
    from advfast.bench import compare, environment
    from advfast.bench.suite import cases
    from advfast.report.timings import timing_table
    from advfast.training.progress import announce

    settings = given(
        surrogate=surrogate, recipe=recipe, batch=batch_size, size=size, classes=classes,
        queries=queries, database=database, bits=bits, k=k, iterations=iterations,
    )  # fmt: skip
    makers = cases([name.lower() for name in names or ["ops"]], device, **settings)
    chosen = [make() for make in makers]
    known = list(dict.fromkeys(name for case in chosen for name in case.contenders))
    wanted = [name.strip() for name in only.split(",")] if only else known
    if unknown := set(wanted) - set(known):
        raise InputError(f"there is no contender {min(unknown)!r}: choose from {', '.join(known)}")

    timings: list[dict[str, object]] = []
    machine, failures = environment(chosen[0].device), []
    if not as_json:
        print("; ".join(f"{name} {fact}" for name, fact in machine.items()))
    for make, case in zip(makers, chosen, strict=True):
        if not (contenders := [name for name in case.contenders if name in wanted]):
            continue
        announce(f"timing {case.title}")
        rows, errors = compare(make, contenders, seconds=seconds, processes=processes)
        for name, error in errors.items():
            failures.append({"case": case.title, "contender": name, "error": error})
            announce(f"{name} failed: {' '.join(error.split())[:300]}")
        if rows and not as_json:
            print(f"\n{timing_table(rows).text()}", flush=True)
        timings += map(asdict, rows)
    if as_json:
        print(json.dumps({"machine": machine, "timings": timings, "failures": failures}, indent=2))
    if failures:
        sys.exit(f"error: {len(failures)} of {len(failures) + len(timings)} contenders failed")
