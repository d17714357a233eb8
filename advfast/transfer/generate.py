"""Write a run's adversarial images as PNG files."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from advfast.data.folder import ImageFolder
from advfast.data.images import write_png
from advfast.data.loader import in_order, indexed_batches
from advfast.errors import InputError
from advfast.models.ensemble import Classifiers
from advfast.ops.quantise import budget_levels
from advfast.training import ranks
from advfast.training.hardware import pick_device
from advfast.training.progress import progress as show
from advfast.transfer.adversary import DEFAULT_EPS
from advfast.transfer.lookup import AttackLike, as_attacks
from advfast.transfer.targets import only_target


def default_batch_size(device: torch.device, size: int) -> int:
    """Small on a CPU, where a batch is fastest while its activations fit the cache."""
    return min(max(4 * 224**2 // size**2, 4), 256) if device.type == "cpu" else 64


def generate(
    run: AttackLike,
    *,
    data: str | Path,
    out: str | Path,
    eps: float = DEFAULT_EPS,
    clean_out: str | Path | None = None,
    skip_unreadable: bool = False,
    target: int | str | None = None,
    surrogate: Classifiers | None = None,
    iterations: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
) -> list[Path]:
    """Write `out/<relative path>.png` for each image in `data`, and return those paths.

    The budget holds exactly against the preprocessed images, which `clean_out` saves. No file is
    ever replaced. `run` may be a method that needs no training, as in `evaluate`. `target`
    also chooses one of a run's several targets.
    """
    budget_levels(eps)
    folder = ImageFolder(data)
    attack, *_ = attacks = as_attacks(
        [run], pick_device(device), target, surrogate, iterations, seed
    )
    target = only_target(attack.name, [each.target for each in attacks])
    truth = folder.labels(attack.classes) if attack.uses_labels else None
    roots = [Path(root) for root in (out, clean_out) if root is not None]
    if len({root.resolve() for root in roots}) < len(roots):
        raise InputError("the clean images need a folder of their own")
    for root in roots:
        if root.resolve().is_relative_to(folder.root.resolve()):
            raise InputError(f"{root} lies within {data}, so its files would count as data")
    paths = [[root / name for name in folder.png_names()] for root in roots]
    ranks.check_same(
        "attacks or images", [attack.name, target, eps, len(folder), list(map(str, roots))]
    )
    with ranks.together():  # so that no rank writes while another still looks
        if taken := next((path for group in paths for path in group if path.exists()), None):
            raise InputError(f"{taken} exists already: choose another folder")

    batches = in_order(len(folder), batch_size or default_batch_size(attack.device, attack.size))
    batches = batches[ranks.part(len(batches))]
    images = indexed_batches(folder.read, batches, attack.size, skip=skip_unreadable)
    written: list[int] = []
    writing: list[Future[None]] = []
    with (
        ranks.together(),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        show("generating", progress) as update,
    ):
        for batch, clean in images:
            labels = torch.tensor([truth[index] for index in batch]) if truth else None
            adversarial = attack.pixels(clean / 255, eps, labels).cpu()
            _finish(writing)  # the last batch, which was written while this one was made
            for group, pixels in zip(paths, (adversarial, clean), strict=False):
                rows = zip(batch, pixels.permute(0, 2, 3, 1).numpy(), strict=True)
                writing += [pool.submit(write_png, group[index], row) for index, row in rows]
            written += batch
            update((batch[-1] + 1) / batches[-1].stop, f"{len(folder)} images")
        _finish(writing)
    return [paths[0][index] for part in ranks.gather(written) for index in part]


def _finish(writing: list[Future[None]]) -> None:
    """Wait for these files, and raise any error that they met."""
    while writing:
        writing.pop(0).result()
