"""One whole training step of any transfer method."""

import copy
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
    network_baselines,
)
from advfast.bench.models import classifier, name_of
from advfast.bench.plain import Form
from advfast.models.ensemble import Classifiers, Ensemble, Surrogate, listed, load_surrogate
from advfast.ops import sample_views, use_backend
from advfast.settings.transfer import Recipe
from advfast.shapes import Shape
from advfast.training import loop
from advfast.training.hardware import pick_device, pick_dtype
from advfast.training.method import Method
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

    def surrogate(self, form: Form) -> Surrogate:
        members = [classifier(model, self.size) for model in listed(self.models)]
        return load_surrogate(members, self.device, form.dtype)

    def images(self, shape: Shape, form: Form) -> Tensor:
        images = torch.rand(self.recipe.batch_size, *shape, device=self.device)
        return images.contiguous(memory_format=form.layout)

    def training(self, form: Form) -> tuple[GeneratorMethod, Any]:
        """The method and a batch for it."""
        surrogate, kind = self.surrogate(form), METHODS[self.method]
        generator = Generator(self.recipe, surrogate.shape).to(self.device)
        batch = [self.images(surrogate.shape, form) for _ in range(1 + kind.needs_examples)]
        if kind.needs_labels:
            batch.append(torch.randint(surrogate.classes, batch[0].shape[:1], device=self.device))
        method = kind(generator, surrogate, _TARGET, self.recipe)
        return method, tuple(batch) if kind.needs_examples else batch[0]


def fastest_step(method: Method, batch: Any) -> Work:
    advance = loop.stepper(method)
    for _ in range(RECORDED + 1 if advance.device.type == "cuda" else 0):
        advance(batch, _DONE)
    return partial(advance, batch, _DONE)


def reference_step(method: Method, batch: Any) -> Work:
    return use_backend("reference")(partial(Stepper(method, loop.updater(method)), batch, _DONE))


def unfreeze(model: Any, compiler: Compiler, form: Form) -> None:
    """Have a `FrozenClassifier` run on plain layers."""
    vars(model)["logits"] = compiler(plain.network(copy.deepcopy(model.source), form))


def _unfused(setup: _Setup, compiler: Compiler, form: Form) -> Work:
    """The method's own losses on plain layers and reference ops. Each network is compiled alone."""
    method, batch = setup.training(form)
    surrogate: Any = method.surrogate
    for member in surrogate.members if isinstance(surrogate, Ensemble) else [surrogate]:
        unfreeze(member, compiler, form)
    method.trained.to(memory_format=form.layout)
    for network in (method.generator, *getattr(method, "copies", ())):
        vars(network)["forward"] = compiler(network.forward)
    return reference_step(method, batch)


def _paper_cbla(setup: _Setup, compiler: Compiler, form: Form) -> Work:
    """Written out, so that the whole loss compiles as one graph."""
    surrogate: Any = setup.surrogate(form)
    recipe, dtype = setup.recipe, surrogate.dtype
    network = Generator(recipe, surrogate.shape).to(setup.device).network
    assert network
    clean = setup.images(surrogate.shape, form)
    generate = plain.network(network, form._replace(cast=False))  # bf16 would lose its updates
    classify = plain.network(surrogate.source, form)
    optimizer = torch.optim.Adam(network.parameters(), recipe.lr, recipe.betas, fused=True)
    kernel = plain.gaussian(setup.device)

    @compiler
    def loss(params: Tensor) -> Tensor:
        images = plain.residual_image(generate, clean, recipe.eps)
        images = plain.smooth_project(images, clean, recipe.eps, kernel)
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
    ours = Form(pick_dtype(setup.device), channels_last=True)
    contenders: Contenders = {
        "advfast": lambda: fastest_step(*setup.training(ours)),
        **network_baselines(setup.device, baseline),
    }
    names = name_of(",".join(map(name_of, models)), size)
    title = f"{method} step, {recipe} recipe, {names}, batch {settings.batch_size}"
    return Case(title, setup.device, contenders)
