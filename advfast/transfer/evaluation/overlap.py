"""Which of the scored images a run was trained on."""

from pathlib import Path
from typing import Any

from advfast.data import held_back
from advfast.data.folder import ImageFolder
from advfast.data.sources import ImageSource
from advfast.errors import InputError


def trained_on(source: ImageSource, data: dict[str, Any], seed: int) -> set[int]:
    """Places in `source` of the images that a run's `data` record stands for.

    They are looked for in `source` itself, which may be a copy, and in the recorded folder if one
    lies within the other.
    """
    kept, _ = held_back.split(data["images"], data.get("held_back", 0))
    if not isinstance(folder := source, ImageFolder):
        part = source.whole().sample(data["images"], seed)
        same = len(part) == data["images"] and part.fingerprint() == data["fingerprint"]
        rows = set(part.select(kept).rows) if same else set()
        return {place for place, row in enumerate(source.rows) if row in rows}
    here, there = folder.root.resolve(), Path(data["folder"]).resolve()
    nested = here != there and (here.is_relative_to(there) or there.is_relative_to(here))
    for root in [here, there] if nested else [here]:
        try:
            used = ImageFolder(root, max_images=data["images"], seed=seed)
        except InputError:  # it is gone
            continue
        if len(used) == data["images"] and used.fingerprint() == data["fingerprint"]:
            paths = {f"{root}/{name}" for name in used.select(kept).names}
            return {n for n, name in enumerate(folder.names) if f"{here}/{name}" in paths}
    return set()
