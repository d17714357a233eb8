"""The two named recipes of each method, and a user's changes to them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from advfast.errors import InputError
from advfast.settings.training import Length
from advfast.settings.transfer import FOR_TILES, MethodSettings, Recipe, RecipeChanges
from advfast.transfer.method import GeneratorMethod
from advfast.transfer.methods.registry import METHODS
from advfast.user_code import OWN, name_of, resolved

_FAST_0_3 = Recipe(
    eps=16 / 255,
    strength=0.5,
    crop=0.4,
    generator="shallow",
    width=16,
    predicts="tile",
    batch_size=2,
    lr=5e-3,
    betas=(0.9, 0.99),
    decay=True,
    fade=0.1,
    sigma=None,
    tile=112,
    window=128,
)
_CDA = Recipe(generator="resnet", width=64, lr=2e-4, sigma=None)
_TTP = replace(_CDA, sigma=1.0, strength=1.0, crop=0.08)

Recipes = Mapping[str, Mapping[str, Recipe]]
# A study that advfast 0.3 began is named by these, and goes on with them.
RECIPES_0_3: Recipes = {
    "cbla": {"paper": Recipe(), "fast": _FAST_0_3},
    "gap": {"paper": replace(_CDA, predicts="scaled", dropout=0.0), "fast": _FAST_0_3},
    "cda": {"paper": _CDA, "fast": _FAST_0_3},
    "ttp": {"paper": _TTP, "fast": _FAST_0_3},
    "m3d": {"paper": _TTP, "fast": _FAST_0_3},
    "pattern": {
        "paper": Recipe(generator="none", predicts="delta", decay=True),
        "fast": replace(_FAST_0_3, generator="none"),
    },
}
_FAST = replace(_FAST_0_3, views="zoom", tile_lr=0.05, chroma=0.7, erase=True, photo_start=True)
# `fast` on small images: a photo has no room there, and each pixel's place matters.
_SMALL = replace(_FAST_0_3, views="none", fade=1.0, generator="unet", batch_size=16)
RECIPES: Recipes = {
    **{method: {**named, "fast": _FAST, "small": _SMALL} for method, named in RECIPES_0_3.items()},
    "cbla": {"paper": Recipe(predicts="residual"), "fast": _FAST, "small": _SMALL},
    "pattern": {
        "paper": RECIPES_0_3["pattern"]["paper"],
        "fast": replace(_FAST, generator="none", erase=False),
        "small": replace(_SMALL, generator="none"),
    },
}
SCALED = ("batch_size", "width")  # what `fast` fits to the length and the device, unless given
DEFAULT_LENGTHS = {"paper": Length(epochs=15), "fast": Length(minutes=10)}
_NO_VIEWS = ("loss", "views", "strength", "crop")
_UNUSED = {
    "gap": _NO_VIEWS,
    "cda": _NO_VIEWS,
    "ttp": ("loss", "views"),
    "m3d": ("loss", "views"),
    "pattern": ("generator", "width", "lr", "betas", "dropout"),
}


@dataclass(frozen=True)
class Choice:
    """A method, and a named recipe with the user's changes."""

    method: str
    kind: type[GeneratorMethod]
    code: dict[str, Any]  # the user's own method, loss and generator
    name: str
    recipe: Recipe
    length: Length
    changes: dict[str, Any]
    differing: list[str]  # the changes that the name alone would not give
    small: Recipe  # in the place of `recipe`, on small images

    @property
    def title(self) -> str:
        """The name with the settings that differ, as tables show it."""
        shown = [
            f"eps={255 * self.changes[key]:.3g}/255"
            if key == "eps"
            else f"{key}={str(self.changes[key]).removeprefix(OWN)}"
            for key in self.differing
        ]
        return f"{self.name} ({', '.join(shown)})" if shown else self.name


def _method(given: Any) -> tuple[str, type[GeneratorMethod], str]:
    """Its name, its class, and the method that it derives from, whose recipes it takes."""
    kind = METHODS.get(given.lower()) if isinstance(given, str) else given
    if not (isinstance(kind, type) and issubclass(kind, GeneratorMethod)):
        raise InputError(
            f"method must be one of {', '.join(RECIPES)}, or a class that derives from"
            f" advfast.transfer.GeneratorMethod, not {given!r}"
        )
    if isinstance(given, str):
        return given.lower(), kind, given.lower()
    if kind.loss is GeneratorMethod.loss and kind.losses is GeneratorMethod.losses:
        raise InputError(f"{kind.__name__} needs a method loss(self, batch, progress)")
    base = next((name for name, known in METHODS.items() if issubclass(kind, known)), "cbla")
    return base if METHODS[base] is kind else kind.__name__, kind, base


def choose_recipe(given: Any, options: Mapping[str, Any], recipes: Recipes = RECIPES) -> Choice:
    """What the options of `train` ask for. The title lists changes in their order."""
    method, kind, family = _method(resolved(given))
    own = {key: value for key, value in options.items() if key in MethodSettings.model_fields}
    settings = MethodSettings.of(own)
    changes = {key: getattr(settings, key) for key in own if key in RecipeChanges.model_fields}
    code: dict[str, Any] = {} if kind is METHODS[family] else {"method": kind}
    for key in changes.keys() & {"loss", "generator"}:
        if callable(found := resolved(changes[key])):
            code[key], changes[key] = found, OWN + name_of(found)
        elif found is not changes[key] or found.startswith(OWN):
            raise InputError(f"your own {key} must be a function or a module, not {found!r:.80}")
    if "loss" in code and not issubclass(kind, METHODS["cbla"]):
        raise InputError(f"{method} has a loss of its own: give yours to cbla")
    name, named = settings.recipe, recipes[family]
    forms = [named[name], named.get("small", named[name]) if name == "fast" else named[name]]
    if "generator" in code:
        forms = [replace(form, predicts="perturbation") for form in forms]
    base = {k: v for k, v in asdict(forms[0]).items() if k not in _UNUSED.get(family, ())}
    if unknown := changes.keys() - base.keys():
        raise InputError(f"unknown setting {min(unknown)!r}: {method} has {', '.join(base)}")
    recipe, small = (_changed(form, name, changes) for form in forms)
    differing = [k for k, v in changes.items() if v != base[k] or (name == "fast" and k in SCALED)]
    length = settings.length(DEFAULT_LENGTHS[name])
    return Choice(method, kind, code, name, recipe, length, changes, differing, small)


def _changed(recipe: Recipe, name: str, changes: Mapping[str, Any]) -> Recipe:
    """With the user's changes, and what follows from them."""
    if changes.get("predicts", recipe.predicts) != "tile":
        if given := [key for key in FOR_TILES if changes.get(key)]:
            raise InputError(f'{given[0]} is for predicts="tile"')
        recipe = replace(recipe, **{key: getattr(Recipe, key) for key in FOR_TILES})
    if name == "paper" and "generator" in changes:  # each network has its published width
        recipe = replace(recipe, width=64 if changes["generator"] == "resnet" else 32)
    if changes.keys() & {"strength", "crop"}:
        recipe = replace(recipe, views="sic")
    recipe = replace(recipe, **changes)
    if recipe.generator == "none" and recipe.predicts not in ("delta", "tile"):
        raise InputError("a generator with no network is the method `pattern`")
    return recipe


def stored_recipe(settings: Mapping[str, Any]) -> Recipe:
    """The recipe in a run's settings.json, validated."""
    return Recipe(**RecipeChanges.of(settings["recipe"]).given())
