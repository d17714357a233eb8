"""What all settings share: validation with plain messages, and the common kinds of value."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self, TypeVar, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    create_model,
)
from pydantic.fields import FieldInfo

from advfast.eps import check_eps, parse_eps
from advfast.errors import InputError
from advfast.user_code import OWN, names_object

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])

_PLAINLY = {
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
    "less than": "below",
    "a valid": "a",
    "a integer": "a whole number",
}


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Raises an `InputError` that names each bad setting."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError("; ".join(map(cls._problem, error.errors()))) from None

    def given(self, among: "type[Settings] | None" = None) -> dict[str, Any]:
        """Those that the user set, in the order of their declaration."""
        names = (among or type(self)).model_fields
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    @classmethod
    def _problem(cls, error: Mapping[str, Any]) -> str:
        name = ".".join(part for part in error["loc"] if isinstance(part, str))
        if error["type"] == "extra_forbidden":
            close = get_close_matches(name, cls.model_fields, 1)
            return f"unknown setting {name!r}" + "".join(f": did you mean {x}?" for x in close)
        if error["type"] == "missing":
            return f"{name} is required"
        if error["type"] == "value_error":
            text = str(error["ctx"]["error"])
            return text if text.startswith(name) else f"{name}: {text}"
        rule = re.sub(r"^\w+ should|, unable to.*|, got .*| after validation.*", "", error["msg"])
        for long, short in _PLAINLY.items():
            rule = rule.replace(long, short)
        verb = " must" if " should " in error["msg"] else ": "
        return f"{name}{verb}{rule}, not {error['input']!r:.80}"


def about(description: str, **limits: Any) -> Any:
    """A setting's line in `--help`, and pydantic's limits, such as `le`."""
    return Field(description=description, **limits)


def changes_to(defaults: type) -> type[Settings]:
    """Settings for the fields of a dataclass. Read them with `given`: the rest are None."""
    hints = get_type_hints(defaults, include_extras=True)
    fields: dict[str, Any] = {name: (hint, None) for name, hint in hints.items()}
    return create_model(f"{defaults.__name__}Changes", __base__=Settings, **fields)


def keywords(settings: type[Settings]) -> Callable[[Function], Function]:
    """Show a function's `**options` as those settings, in its signature and in `help`."""

    def decorate(function: Function) -> Function:
        fields = settings.model_fields.items()
        lines = [f"    {name}: {field.description}" for name, field in fields]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Keywords:", *lines])
        return with_keywords(function, settings, lambda _, field: (field.annotation, field.default))

    return decorate


def with_keywords(
    function: Function,
    settings: type[Settings],
    declare: Callable[[str, FieldInfo], tuple[Any, Any]],
) -> Function:
    """Put a keyword for each setting, required ones first, in the place of `**options`."""
    signature, kind = inspect.signature(function), inspect.Parameter
    parameters = [x for x in signature.parameters.values() if x.kind is not kind.VAR_KEYWORD]
    for name, field in sorted(settings.model_fields.items(), key=lambda x: not x[1].is_required()):
        annotation, default = declare(name, field)
        default = kind.empty if field.is_required() else default
        parameters.append(kind(name, kind.KEYWORD_ONLY, default=default, annotation=annotation))
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


def as_python(value: Any) -> Any:
    """An array or a tensor as a list or a number, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _listed(value: Any) -> Any:
    value = as_python(value)
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    return list(value) if several else [value]


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _two(value: Any) -> Any:
    """One value stands for two of it."""
    items = _listed(_split(value))
    return 2 * items if len(items) == 1 else items


def _distinct(items: list[Any]) -> list[Any]:
    return [item for index, item in enumerate(items) if item not in items[:index]]


def _within_images(eps: float) -> float:
    check_eps(eps)
    return eps


def _or_code(value: Any, validate: Callable[[Any], Any]) -> Any:
    own = callable(value) or names_object(value) or str(value).startswith(OWN)
    return value if own else validate(value)


# A user's function, class or module passes too, as does FILE.py:NAME.
OrCode = WrapValidator(_or_code)
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, AnyCase]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, BeforeValidator(lambda value: parse_eps(str(as_python(value))))]
Eps = Annotated[Fraction, Field(gt=0), AfterValidator(_within_images)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
# For a command line or TOML, which have no None.
OrNone = Annotated[T | None, BeforeValidator(lambda x: None if str(x).lower() == "none" else x)]
# One value stands for a list of one.
Several = Annotated[
    list[T], Field(min_length=1), BeforeValidator(_listed), AfterValidator(_distinct)
]
Commas = Annotated[Several[T], BeforeValidator(_split)]
Pair = Annotated[tuple[T, T], BeforeValidator(_two)]


class CallSettings(Settings):
    """What every job takes. A study sets these itself."""

    seed: Annotated[Seed, about("Seed of every random draw.")] = 0
    device: Annotated[Any, about("cpu, cuda, cuda:1, ... [default: a GPU if there is one]")] = None
    progress: Annotated[bool, about("Show progress.")] = True
