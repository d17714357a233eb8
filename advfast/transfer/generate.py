"""Write a run's adversarial images as PNG files."""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch

from advfast.data.folder import ImageFolder
from advfast.data.loader import default_batch_size, in_order
from advfast.data.png_folder import PngFolder
from advfast.data.sources import open_images
from advfast.errors import InputError
from advfast.ops.quantise import as_floats, budget_levels, host_bytes
from advfast.settings.base import keywords
from advfast.settings.transfer import GenerateSettings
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


@keywords(GenerateSettings)
def generate(run: AttackLike, **options: Any) -> list[Path]:
    """Write `out/<relative path>.png` for each image in `data`, and return those paths.

    Images that are not files are named by their place.

    The budget holds exactly against the preprocessed images, which `clean_out` saves. `run` may be
    a method that needs no training, and `labels` a label file, as in `evaluate`. `target` also
    chooses one of a run's several targets.

    After an interruption, the same call writes the images that are missing. No file is ever
    replaced, and a folder with images of another attack, budget or data is refused.
    """
    settings = GenerateSettings.of(options)
    eps, labels, source = (
        settings.eps,
        settings.labels,
        open_images(settings.data, fit=settings.fit),
    )
    budget_levels(eps)
    attack, *_ = attacks = as_attacks([run], settings, source)
    target = only_target(attack.name, [each.target for each in attacks])
    needed = (attack.uses_labels and not attack.targeted) or labels is not None
    classes = attack.classes_of(source.labels(attack.classes, labels) if needed else None)
    shape = source.shape_for(attack.shape)
    roots = [root for root in (settings.out, settings.clean_out) if root is not None]
    if len({root.resolve() for root in roots}) < len(roots):
        raise InputError("the clean images need a folder of their own")
    folders = [source.root] if isinstance(source, ImageFolder) else []
    for root, folder in product(roots, folders):
        if root.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{root} lies within {folder}, so its files would count as data")
    fit = [] if (source.fit, shape.channels) == ("crop", 3) else [source.fit, shape]
    origin = _origin(attack, eps)
    outputs = [PngFolder(roots[0], source, origin and origin + fit, classes)]
    outputs += [PngFolder(root, source, ["preprocessed", attack.size, *fit]) for root in roots[1:]]
    ranks.check_same(
        "attacks or images", [attack.name, target, eps, len(source), list(map(str, roots))]
    )
    if ranks.count() > 1:  # a stream may give each rank its own share
        ranks.check_same("images", source.fingerprint())
    with ranks.together():  # so that no rank writes while another still looks
        for output in outputs:
            output.scan(ignored=[*folders, *roots])
    missing = sorted(set().union(*(output.missing for output in outputs)))

    size = settings.batch_size or default_batch_size(attack.device, shape)
    batches = [missing[part.start : part.stop] for part in in_order(len(missing), size)]
    batches = batches[ranks.part(len(batches))]
    images = source.batches(batches, shape, skip=settings.skip_unreadable)
    waiting = {index for batch in batches for index in batch}
    writing: list[Future[None]] = []
    with (
        ranks.together(),
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        progress_bar("generating", settings.progress) as update,
    ):
        for batch, clean in images:
            own = torch.tensor([classes[index] for index in batch]) if classes else None
            adversarial = attack.pixels(as_floats(clean), eps, own).cpu()
            clean = host_bytes(clean) if clean.is_floating_point() else clean
            _finish(writing)  # the last batch, which was written while this one was made
            for output, pixels in zip(outputs, (adversarial, clean), strict=False):
                rows = zip(batch, pixels.permute(0, 2, 3, 1).numpy(), strict=True)
                writing += [
                    pool.submit(output.writer(i, row)) for i, row in rows if i in output.missing
                ]
            waiting.difference_update(batch)
            update((batch[-1] + 1) / (batches[-1][-1] + 1), f"{len(source)} images")
        _finish(writing)
    skipped = {index for part in ranks.gather(sorted(waiting)) for index in part}
    return [path for index, path in enumerate(outputs[0].paths) if index not in skipped]


def _origin(attack: Adversary, eps: float) -> list[Any] | None:
    """All that decides what `attack` makes of an image, or None for a user's own attack."""
    common = [attack.method, attack.recipe, attack.target, attack.size, attack.seed, eps]
    common += ["a target for each"] * bool(attack.image_targets)
    if type(attack) is Attack:
        return [*common, read_settings(attack.folder), digest(attack.folder / WEIGHTS)]
    if type(attack) is Iterative and attack.defence == NO_DEFENCE:
        members = getattr(attack.model, "members", [attack.model])
        return [*common, [[m.fingerprint, m.size, m.mean, m.std] for m in members]]
    return common if type(attack) is Control else None


def _finish(writing: list[Future[None]]) -> None:
    """Wait for these files, and raise any error that they met."""
    while writing:
        writing.pop(0).result()
