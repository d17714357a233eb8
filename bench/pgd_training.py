"""A step of examples/pgd_training.py, new weights included, beside plain PyTorch.

python -m bench.pgd_training
"""

import copy
from functools import partial

import timm
import torch
import torch.nn.functional as F

from advfast import freeze
from advfast.bench.case import Case
from advfast.bench.timing import alternate
from advfast.engine.fused import fused
from advfast.ops.precision import autocast
from examples.pgd_training import pgd

CPU = torch.device("cpu")


def contender(name, batch, dtype):
    """Plain PyTorch attacks the model itself, or a copy with weights of `dtype`."""
    model = timm.create_model("resnet18", num_classes=10).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)
    clean = torch.rand(batch, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (batch,))
    twin = freeze(model, dtype=dtype) if name == "advfast" else copy.deepcopy(model).to(dtype)
    twin = model if name == "itself" else twin.eval().requires_grad_(False)

    def step():
        with autocast(CPU, dtype):
            if twin is not model:
                twin.load_state_dict(model.state_dict())
            adversarial = pgd(twin.eval(), clean, labels)
            model.train()
            logits = fused(model, adversarial) if name == "advfast" else model(adversarial)
            loss = F.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


if __name__ == "__main__":
    for dtype in (torch.float32, torch.bfloat16):
        for batch in (32, 128):
            ways = {x: partial(contender, x, batch, dtype) for x in ("advfast", "itself", "a copy")}
            ours, *others = timings = alternate(Case("PGD-7", CPU, ways), list(ways), seconds=0.5)
            times = ", ".join(f"{x.contender} {1e3 * x.seconds:.0f}" for x in timings)
            ratio = min(x.seconds for x in others) / ours.seconds
            print(f"{dtype}, batch {batch}: {ratio:.2f}x  ms: {times}")
