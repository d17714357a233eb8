"""`advfast demo` and `doctor`."""

import itertools
import platform
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from advfast.cli.options import given, option
from advfast.errors import InputError


def demo(
    which: Annotated[str, typer.Argument(help="transfer or retrieval")] = "transfer",
    out: Annotated[Path | None, option("A new folder. [default: runs/demo-N]")] = None,
    minutes: Annotated[
        float | None, option("Training time. [default: 2.5, or 1 for retrieval]")
    ] = None,
) -> None:
    """Train a generator on sample photos, attack a model with it, and show the result."""
    if which not in ("transfer", "retrieval"):
        raise InputError(f"the demo must be transfer or retrieval, not {which!r}")
    if out is None:
        out = next(
            path for n in itertools.count(1) if not (path := Path(f"runs/demo-{n}")).exists()
        )
    from advfast.demo import retrieval_demo, transfer_demo

    run = transfer_demo if which == "transfer" else retrieval_demo
    print(run(out, **given(minutes=minutes)))


def doctor(
    check: Annotated[
        bool, typer.Option("--check", help="Also run each kernel against its reference.")
    ] = False,
) -> None:
    """Print versions, the device, and the backend that each op will use."""
    import torch

    from advfast.native import extension, simd_level
    from advfast.ops import backend_for
    from advfast.training.hardware import pick_device, pick_dtype
    from advfast.triton_probe import why_no_triton

    facts = {"python": platform.python_version()}
    for package in ("advfast", "torch", "timm", "triton"):
        found = next(iter(metadata.distributions(name=package)), None)
        facts[package] = found.version if found else "not installed"
    device = pick_device()
    facts["cpu"] = f"{platform.machine()}, {simd_level()}, {torch.get_num_threads()} threads"
    facts["built with"] = extension.compiler().strip()
    why = extension.why_no_cuda()
    facts["cuda module"] = f"left out, as {why}" if why else "built"
    facts["triton kernels"] = f"off, as {why}" if (why := why_no_triton()) else "ready for a GPU"
    facts["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    facts["precision"] = str(pick_dtype(device)).removeprefix("torch.")
    backend = backend_for(torch.empty(0, device=device))
    facts |= dict.fromkeys(
        ("smooth_project", "cosine_loss", "sic_views", "projected_step"), backend
    )
    for name, fact in facts.items():
        print(f"{name:16}{fact}")
    if check:
        from advfast.check import check_kernels

        passed = []
        for name, good, note in check_kernels(device):
            print(f"{'ok' if good else 'FAILED':8}{name:32}{note}", flush=True)
            passed.append(good)
        if not all(passed):
            raise typer.Exit(1)
