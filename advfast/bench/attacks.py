"""Adversarial images from clean ones: by an iterative attack, and by the paper's generator."""

from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torchvision.transforms import Normalize

from advfast.bench import plain, plain_attacks
from advfast.bench.case import (
    Case,
    Compiler,
    Contenders,
    Device,
    Work,
    check_counts,
    compiled,
    network_baselines,
)
from advfast.bench.models import classifier, name_of
from advfast.bench.plain import Form
from advfast.engine.frozen import freeze
from advfast.errors import InputError
from advfast.models.classifier import ClassifierLike, FrozenClassifier
from advfast.ops.quantise import quantise
from advfast.shapes import Shape
from advfast.training.hardware import pick_device
from advfast.transfer.attacks.iterative import STEP, Iterative
from advfast.transfer.generator.model import Generator
from advfast.transfer.methods.recipes import choose_recipe

_EPS = 16 / 255
_COMPILED = ("compile", "reduce-overhead")


def _images(batch: int, shape: Shape, device: torch.device) -> Tensor:
    draws = torch.Generator().manual_seed(0)
    return torch.randint(256, (batch, *shape), generator=draws).to(device) / 255


def iterative(
    device: Device = None,
    *,
    method: str = "mim",
    model: ClassifierLike = "resnet50",
    batch: int = 8,
    size: int | None = None,
    iterations: int = 5,
) -> Case:
    check_counts(batch=batch, size=size, iterations=iterations)
    if method not in plain_attacks.NAMES:
        raise InputError(f"method must be one of {', '.join(plain_attacks.NAMES)}, not {method!r}")
    where = pick_device(device)

    def ours(precision: str) -> Work:
        surrogate = classifier(model, size)
        attack = Iterative(
            method, target=0, surrogate=surrogate, iterations=iterations, device=where,
            precision=precision,
        )  # fmt: skip
        return partial(attack, _images(batch, attack.model.shape, where), _EPS)

    def parts() -> tuple[nn.Module, nn.Module, Tensor]:
        loaded = FrozenClassifier(classifier(model, size), where)
        images = _images(batch, loaded.shape, where)
        return Normalize(loaded.mean, loaded.std), loaded.source, images

    def baseline(compiler: Compiler, form: Form) -> Work:
        normalise, module, images = parts()
        network = compiler(plain.network(module, form))
        member = plain_attacks.Member(lambda x: network(normalise(x)), module)
        return partial(plain_attacks.attack, method, [member], images, _EPS, iterations)

    def by_torchattacks() -> Work:
        from torchattacks import MIFGSM

        normalise, module, images = parts()
        step = max(STEP, _EPS / iterations)
        attack = MIFGSM(nn.Sequential(normalise, module), _EPS, step, iterations)
        attack.set_mode_targeted_by_label(quiet=True)
        return partial(attack, images, images.new_zeros(batch, dtype=torch.int64))

    contenders: Contenders = {
        "advfast": partial(ours, "auto"),
        "advfast fp32": partial(ours, "fp32"),
        **network_baselines(where, baseline),
    }
    if method == "cfm":  # each step's hooks would be compiled anew
        contenders = {name: x for name, x in contenders.items() if not name.startswith(_COMPILED)}
    if method == "mim" and find_spec("torchattacks"):
        contenders["torchattacks"] = by_torchattacks
    title = f"{plain_attacks.NAMES[method]} on {name_of(model, size)}"
    return Case(f"{title}, {iterations} steps, batch {batch}", where, contenders)


def generate(device: Device = None, *, batch: int = 4, size: int = 224) -> Case:
    """With the paper's U-Net, to 8-bit pixels. advfast computes them in fp32."""
    check_counts(batch=batch, size=size)
    where, shape = pick_device(device), Shape.of(size)

    def untrained() -> Generator:
        return Generator(choose_recipe("cbla", {"recipe": "paper"}).recipe, shape).to(where).eval()

    def ours() -> Work:
        generator, images = untrained(), _images(batch, shape, where)
        assert generator.network
        frozen = freeze(generator.network)

        @torch.no_grad()
        def work() -> Tensor:
            clean = images.contiguous(memory_format=torch.channels_last)
            return quantise(generator(clean, _EPS, frozen), clean, _EPS)

        return work

    def baseline(compiler: Compiler, form: Form) -> Work:
        unet, kernel = untrained().network, plain.gaussian(where)
        assert unet
        network = plain.network(unet.requires_grad_(False), form)

        def pixels(clean: Tensor) -> Tensor:
            image = plain.residual_image(network, clean, _EPS)
            adversarial = plain.smooth_project(image, clean, _EPS, kernel)
            return (255 * adversarial).round().byte()

        return torch.no_grad()(partial(compiler(pixels), _images(batch, shape, where)))

    contenders: Contenders = {
        "advfast": ours,
        **network_baselines(where, baseline),
        **compiled(where, partial(baseline, form=Form(channels_last=True)), " fp32"),
    }
    return Case(f"generation, {batch}×3×{size}×{size}", where, contenders)
