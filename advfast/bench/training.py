"""One whole training step of any transfer method."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from advfast.bench import plain
from advfast.bench.case import (
    Case,
    Compiler,
    Contenders,
    Device,
    Work,
    check_counts,
    compiled,
    uncompiled,
)
from advfast.bench.models import classifier, name_of
from advfast.models.ensemble import Classifiers, Ensemble, Surrogate, listed, load_surrogate
from advfast.ops import sample_views, use_backend
from advfast.settings.transfer import Recipe
from advfast.shapes import Shape
from advfast.training import loop
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.stepper import RECORDED, Stepper
from advfast.transfer.generator.model import Generator
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.methods.fitting import fitted
from advfast.transfer.methods.recipes import choose_recipe
from advfast.transfer.methods.registry import METHODS

_TARGET = 0
_DONE = 0.9  # past the fading, and with a rate above 0


@dataclass(frozen=True)
class _Setup:
    device: torch.device
    method: str
    recipe: Recipe
    models: Classifiers
    size: int | None

    def surrogate(self, tuned: bool) -> Surrogate:
        members = [classifier(model, self.size) for model in listed(self.models)]
        return load_surrogate(members, self.device, pick_dtype(self.device, _precision(tuned)))

    def images(self, shape: Shape, tuned: bool) -> Tensor:
        images = torch.rand(self.recipe.batch_size, *shape, device=self.device)
        return images.contiguous(memory_format=plain.layout_for(tuned))

    def training(self, tuned: bool = True) -> tuple[GeneratorMethod, Any]:
        """The method and a batch for it."""
        surrogate, kind = self.surrogate(tuned), METHODS[self.method]
        generator = Generator(self.recipe, surrogate.shape).to(self.device)
        batch = [self.images(surrogate.shape, tuned) for _ in range(1 + kind.needs_examples)]
        if kind.needs_labels:
            batch.append(torch.randint(surrogate.classes, batch[0].shape[:1], device=self.device))
        method = kind(generator, surrogate, _TARGET, self.recipe)
        return method, tuple(batch) if kind.needs_examples else batch[0]


def _precision(tuned: bool) -> str:
    return "auto" if tuned else "fp32"


def _advfast(setup: _Setup) -> Work:
    method, batch = setup.training()
    work = partial(loop.stepper(method), batch, _DONE)
    for _ in range(RECORDED + 1 if setup.device.type == "cuda" else 0):
        work()
    return work


def _unfused(setup: _Setup, compiler: Compiler, tuned: bool = True) -> Work:
    """The method's own losses on plain layers and reference ops. Each network is compiled alone."""
    method, batch = setup.training(tuned)
    surrogate: Any = method.surrogate
    for member in surrogate.members if isinstance(surrogate, Ensemble) else [surrogate]:
        vars(member)["logits"] = compiler(plain.network(member.source, member.dtype, tuned))
    method.trained.to(memory_format=plain.layout_for(tuned))
    for network in (method.generator, *getattr(method, "copies", ())):
        vars(network)["forward"] = compiler(network.forward)
    return use_backend("reference")(partial(Stepper(method, loop.updater(method)), batch, _DONE))


def _paper_cbla(setup: _Setup, compiler: Compiler, tuned: bool = True) -> Work:
    """Written out, so that the whole loss compiles as one graph."""
    surrogate: Any = setup.surrogate(tuned)
    recipe, dtype = setup.recipe, surrogate.dtype
    network = Generator(recipe, surrogate.shape).to(setup.device).network
    assert network
    clean = setup.images(surrogate.shape, tuned)
    generate, classify = (plain.network(net, dtype, tuned) for net in (network, surrogate.source))
    optimizer = torch.optim.Adam(network.parameters(), recipe.lr, recipe.betas)
    kernel = plain.gaussian(setup.device)

    @compiler
    def loss(params: Tensor) -> Tensor:
        images = plain.smooth_project(network.image(generate(clean)), clean, recipe.eps, kernel)
        logits = classify(plain.sic_views(images, params, dtype))
        return 3 * plain.cosine_loss(logits.float(), _TARGET)

    def work() -> dict[str, Tensor]:
        optimizer.zero_grad()
        (value := loss(sample_views(len(clean), device=clean.device))).backward()
        optimizer.step()
        return {"loss": value.detach()}

    return work


def step(
    device: Device = None,
    *,
    method: str = "cbla",
    recipe: str = "paper",
    surrogate: Classifiers = "resnet50",
    batch: int | None = None,
    size: int | None = None,
) -> Case:
    """By default the batch is the recipe's, and the size the surrogate's."""
    check_counts(batch=batch, size=size)
    choice = choose_recipe(method, {"recipe": recipe} | ({"batch_size": batch} if batch else {}))
    settings = fitted(choice, 0, 1, 1, pick_device(device))
    setup, models = (
        _Setup(pick_device(device), method, settings, surrogate, size),
        listed(surrogate),
    )
    written_out = (method, recipe, len(models)) == ("cbla", "paper", 1)
    baseline = partial(_paper_cbla if written_out else _unfused, setup)
    contenders: Contenders = {
        "advfast": partial(_advfast, setup),
        "eager": partial(baseline, uncompiled, tuned=False),
        "autocast": partial(baseline, uncompiled),
        **compiled(setup.device, baseline),
    }
    names = name_of(",".join(map(name_of, models)), size)
    title = f"{method} step, {recipe} recipe, {names}, batch {settings.batch_size}"
    return Case(title, setup.device, contenders)
