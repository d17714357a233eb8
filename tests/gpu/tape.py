"""A CUDA graph's rules on the CPU: the same ops, with the same arguments, on the same memory."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or torch.Tag.inplace_view in op.tags or op.namespace == "profiler"):
            # Aliases, since a tensor's own shape may be changed later.
            self.calls.append((op, *tree_map_only(Tensor, _alias, (args, kwargs or {}, result))))
        return result


def _alias(x):
    return torch.empty(0, dtype=x.dtype).set_(x)


class Tape:
    def run(self, work):
        return work()

    def record(self, work):
        with _Recorder() as recorder:
            result = work()

        def replay():
            for op, args, kwargs, outputs in recorder.calls:
                fresh = tree_leaves(op(*args, **kwargs))
                for output, new in zip(tree_leaves(outputs), fresh, strict=True):
                    if isinstance(output, Tensor) and new is not None:
                        output.copy_(new)

        return result, replay
