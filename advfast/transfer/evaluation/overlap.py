"""Which of the scored images a run was trained on."""

from pathlib import Path
from typing import Any

from advfast.data.folder import ImageFolder
from advfast.errors import InputError
from advfast.training.identity import folder_fingerprint


def trained_on(folder: ImageFolder, data: dict[str, Any], seed: int) -> set[int]:
    """Places in `folder` of the images that a run's `data` record stands for.

    They are looked for in `folder` itself, which may be a copy, and in the recorded folder if one
    lies within the other.
    """
    here, there = folder.root.resolve(), Path(data["folder"]).resolve()
    nested = here != there and (here.is_relative_to(there) or there.is_relative_to(here))
    for root in [here, there] if nested else [here]:
        try:
            used = ImageFolder(root, max_images=data["images"], seed=seed)
        except InputError:  # it is gone
            continue
        if len(used) == data["images"] and folder_fingerprint(used) == data["fingerprint"]:
            paths = {f"{root}/{name}" for name in used.names}
            return {n for n, name in enumerate(folder.names) if f"{here}/{name}" in paths}
    return set()
