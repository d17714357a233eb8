"""All that a training needs to go on exactly, as one safetensors file."""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from advfast.ops.seeds import seed_torch
from advfast.storage import read_versioned
from advfast.training import ranks
from advfast.training.method import parameters_of
from advfast.training.tensor_files import plain_copies, read_tensors, serialise

_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    facts: dict[str, Any]
    tensors: Mapping[str, Tensor]

    def content(self) -> bytes:
        # As a tensor, the facts come under the checksum.
        text = bytearray(json.dumps({"version": _VERSION} | self.facts).encode())
        return serialise({**self.tensors, "facts": torch.frombuffer(text, dtype=torch.uint8)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors = read_tensors(path, needs_checksum=True)

        def stored(_: Path) -> bytes:
            return tensors.pop("facts").numpy().tobytes()

        return cls(read_versioned(path, _VERSION, dict, key="version", read=stored), tensors)


class State:
    """The modules that training changes, their optimisers, and each rank's random numbers."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None = None,
    ) -> None:
        self.modules, self.optimizers, self.scaler = nn.ModuleList(modules), optimizers, scaler
        known = set(self.modules.parameters())
        if not all(known.issuperset(parameters_of(optimizer)) for optimizer in optimizers):
            raise ValueError("a checkpoint would miss parameters that are trained")
        self.device = next(self.modules.parameters()).device
        # Such as an attention mask. Saved, they would look like a training that has diverged.
        self._masks = {name: x for name, x in self._buffers().items() if not x.isfinite().all()}

    def capture(self) -> dict[str, Tensor]:
        """The state as tensors to save. Every rank must call this."""
        tensors = {
            f"module.{name}": x
            for name, x in self.modules.state_dict().items()
            if name not in self._masks
        }
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer.{number}.{index}.{k}": v for k, v in state.items()}
        if self.scaler:
            tensors |= {f"scaler.{k}": torch.tensor(v) for k, v in self.scaler.state_dict().items()}
        own = {f"random.{kind}": source.get_state() for kind, source in self._random().items()}
        if not ranks.is_first():  # each rank has batch-norm statistics of its own
            own |= {
                f"module.{name}": tensors[f"module.{name}"]
                for name in self._buffers().keys() - self._masks
            }
        for rank, content in enumerate(ranks.gather_bytes(save(plain_copies(own)))):
            tensors |= {f"rank.{rank}.{name}": x for name, x in load(content).items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Load saved tensors. A rank that the checkpoint does not know keeps its random state."""
        tensors = {**tensors, **_below(f"rank.{ranks.rank()}.", tensors)}
        self.modules.load_state_dict(self._masks | _below("module.", tensors))
        for number, optimizer in enumerate(self.optimizers):
            parameters = parameters_of(optimizer)
            state: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, value in _below(f"optimizer.{number}.", tensors).items():
                index, name = key.split(".")
                # Fused optimisers walk memory, so a moment needs its parameter's layout.
                like = value if name == "step" else parameters[int(index)]
                state[int(index)][name] = torch.empty_like(like).copy_(value)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        if self.scaler:
            self.scaler.load_state_dict(
                {k: v.item() for k, v in _below("scaler.", tensors).items()}
            )
        for kind, source in self._random().items():
            if (key := f"random.{kind}") in tensors:
                source.set_state(tensors[key].clone())

    def separate(self, step: int) -> None:
        """Give this rank random numbers of its own. A lone process that starts keeps its seed's."""
        if ranks.rank() or step:
            name = f"{torch.initial_seed()} {ranks.rank()} {step}"
            seed_torch(zlib.crc32(name.encode()), self.device)

    def align(self) -> None:
        """Give every rank the first one's values: other hardware may have drawn them otherwise."""
        values = [x for x in self.modules.state_dict().values() if x.is_floating_point()]
        if not ranks.is_first():
            for value in values:
                value.zero_()
        ranks.all_reduce(values)

    def _buffers(self) -> dict[str, Tensor]:
        values = self.modules.state_dict(keep_vars=True)
        return {name: x for name, x in values.items() if not isinstance(x, nn.Parameter)}

    def _random(self) -> dict[str, torch.Generator]:
        sources = {"cpu": torch.default_generator}
        if self.device.type == "cuda":
            sources["cuda"] = torch.cuda.default_generators[self.device.index]
        return sources


def _below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
