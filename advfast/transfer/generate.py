"""Write a run's adversarial images as PNG files."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from advfast.data.folder import ImageFolder
from advfast.data.loader import in_order, indexed_batches
from advfast.data.png_folder import PngFolder
from advfast.errors import InputError
from advfast.ops.quantise import budget_levels
from advfast.settings.base import keywords
from advfast.settings.transfer import GenerateSettings
from advfast.shapes import Size, sides
from advfast.storage import digest
from advfast.training import ranks
from advfast.training.progress import progress_bar
from advfast.training.run import WEIGHTS, read_settings
from advfast.transfer.attacks.adversary import Adversary
from advfast.transfer.attacks.controls import Control
from advfast.transfer.attacks.iterative import Iterative
from advfast.transfer.attacks.lookup import AttackLike, as_attacks
from advfast.transfer.attacks.trained import Attack
from advfast.transfer.defences import NO_DEFENCE
from advfast.transfer.targets import only_target


def default_batch_size(device: torch.device, size: Size) -> int:
    """Small on a CPU, where a batch is fastest while its activations fit the cache."""
    return min(max(4 * 224**2 // math.prod(sides(size)), 4), 256) if device.type == "cpu" else 64


@keywords(GenerateSettings)
def generate(run: AttackLike, **options: Any) -> list[Path]:
    """Write `out/<relative path>.png` for each image in `data`, and return those paths.

    The budget holds exactly against the preprocessed images, which `clean_out` saves. `run` may be
    a method that needs no training, and `labels` a label file, as in `evaluate`. `target` also
    chooses one of a run's several targets.

    After an interruption, the same call writes the images that are missing. No file is ever
    replaced, and a folder with images of another attack, budget or data is refused.
    """
    settings = GenerateSettings.of(options)
    eps, labels, folder = settings.eps, settings.labels, ImageFolder(settings.data)
    budget_levels(eps)
    attack, *_ = attacks = as_attacks([run], settings)
    target = only_target(attack.name, [each.target for each in attacks])
    known = folder.labels(attack.classes, labels) if attack.uses_labels or labels else None
    truth = known if attack.uses_labels else None
    roots = [root for root in (settings.out, settings.clean_out) if root is not None]
    if len({root.resolve() for root in roots}) < len(roots):
        raise InputError("the clean images need a folder of their own")
    for root in roots:
        if root.resolve().is_relative_to(folder.root.resolve()):
            raise InputError(f"{root} lies within {folder.root}, so its files would count as data")
    outputs = [PngFolder(roots[0], folder, _origin(attack, eps), truth)]
    outputs += [PngFolder(root, folder, ["preprocessed", attack.size]) for root in roots[1:]]
    ranks.check_same(
        "attacks or images", [attack.name, target, eps, len(folder), list(map(str, roots))]
    )
    with ranks.together():  # so that no rank writes while another still looks
        for output in outputs:
            output.scan(ignored=[folder.root, *roots])
    missing = sorted(set().union(*(output.missing for output in outputs)))

    size = settings.batch_size or default_batch_size(attack.device, attack.size)
    batches = [missing[part.start : part.stop] for part in in_order(len(missing), size)]
    batches = batches[ranks.part(len(batches))]
    images = indexed_batches(folder.read, batches, attack.size, skip=settings.skip_unreadable)
    waiting = {index for batch in batches for index in batch}
    writing: list[Future[None]] = []
    with (
        ranks.together(),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        progress_bar("generating", settings.progress) as update,
    ):
        for batch, clean in images:
            classes = torch.tensor([truth[index] for index in batch]) if truth else None
            adversarial = attack.pixels(clean / 255, eps, classes).cpu()
            _finish(writing)  # the last batch, which was written while this one was made
            for output, pixels in zip(outputs, (adversarial, clean), strict=False):
                rows = zip(batch, pixels.permute(0, 2, 3, 1).numpy(), strict=True)
                writing += [pool.submit(output.write, index, row) for index, row in rows]
            waiting.difference_update(batch)
            update((batch[-1] + 1) / (batches[-1][-1] + 1), f"{len(folder)} images")
        _finish(writing)
    skipped = {index for part in ranks.gather(sorted(waiting)) for index in part}
    return [path for index, path in enumerate(outputs[0].paths) if index not in skipped]


def _origin(attack: Adversary, eps: float) -> list[Any] | None:
    """All that decides what `attack` makes of an image, or None for a user's own attack."""
    common = [attack.method, attack.recipe, attack.target, attack.size, attack.seed, eps]
    if type(attack) is Attack:
        return [*common, read_settings(attack.folder), digest(attack.folder / WEIGHTS)]
    if type(attack) is Iterative and attack.defence is NO_DEFENCE:
        members = getattr(attack.model, "members", [attack.model])
        return [*common, [[m.fingerprint, m.size, m.mean, m.std] for m in members]]
    return common if type(attack) is Control else None


def _finish(writing: list[Future[None]]) -> None:
    """Wait for these files, and raise any error that they met."""
    while writing:
        writing.pop(0).result()
