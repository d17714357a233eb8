"""The user's own code in a study, and what tells that it has changed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from advfast.data.sources import ImageSource
from advfast.ops.quantise import as_floats
from advfast.storage import digest
from advfast.study.config import located
from advfast.transfer.attacks.adversary import Adversary
from advfast.user_code import check_may_run, code_digest, names_object, resolved


class Own:
    """`files` are those that the study may run, and `attacks` those that Python gives it."""

    def __init__(self, files: Sequence[Path], attacks: Mapping[str, Any]) -> None:
        for file in files:
            check_may_run(file)
        self.content = sorted(map(digest, files))
        self.attacks = {name.strip().lower(): (name, attack) for name, attack in attacks.items()}

    def attack(self, method: str, root: Path) -> tuple[str, Any] | None:
        """The name and the object, if `method` is an attack that needs no training."""
        if not names_object(method):
            return self.attacks.get(method)
        found = resolved(located(method, root))
        return None if isinstance(found, type) else (method.rpartition(":")[2], found)

    def identity(self, given: Any, attack: Adversary, source: ImageSource, eps: float) -> list[Any]:
        """It includes the attack's result on two images, since its source hides its model."""
        order, shape = [range(min(len(source), 2))], source.shape_for(attack.shape)
        made = [
            attack.pixels(as_floats(x), eps, torch.tensor(rows)).tolist()
            for rows, x in source.batches(order, shape, skip=True)
        ]
        return [attack.name, self.content, code_digest(given), digest(made)]
