"""Hashes that tell a model under whatever name it comes."""

import hashlib
import re

import torch
from torch import Tensor, nn

# A wrapper that only normalises makes no other model, and a batch norm's counter changes nothing.
_INCIDENTAL = re.compile(r"(?!running_)(\w*_)?(mean|std|mu|sigma)s?|num_batches_tracked")


def fingerprints(model: nn.Module, outputs: Tensor) -> tuple[str, str]:
    """Of the parameters and buffers; and of the parameters alone, as advfast 0.3 stored it.

    `outputs`, on fixed images, stand for a model that keeps its weights out of sight.
    """
    digest, parameters = hashlib.sha256(), list(model.parameters())
    for parameter in parameters:
        digest.update(_content(parameter))
    of_parameters, saved = digest.hexdigest(), model.state_dict().keys()
    buffers = [
        buffer
        for name, buffer in model.named_buffers()
        if name in saved
        and not (buffer.numel() <= 3 and _INCIDENTAL.fullmatch(name.rpartition(".")[2].lower()))
    ]
    for tensor in buffers if parameters else [*buffers, outputs.bfloat16()]:
        digest.update(_content(tensor))
    return digest.hexdigest(), of_parameters


def _content(tensor: Tensor) -> memoryview:
    return tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data
