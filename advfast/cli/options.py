"""Options: those that derive from settings, and those that only the command line has."""

from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from advfast.settings.base import CallSettings, Settings, with_keywords

_METAVARS = {int: "INTEGER", float: "NUMBER", Path: "PATH"}


def option(help: str | None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, **more)


def given(**values: Any) -> dict[str, Any]:
    """The options that the user set, so that the library's defaults hold for the rest."""
    return {name: value for name, value in values.items() if value is not None}


def options_from(settings: type[Settings]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command an option for each setting. Its `**options` get those that the user set."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**values: Any) -> None:
            own = {k: v for k, v in values.items() if k not in settings.model_fields}
            chosen = given(**{name: values[name] for name in settings.model_fields})
            command(**own, **settings.of(chosen).given())

        return with_keywords(run, settings, _declare)

    return decorate


def _declare(name: str, field: FieldInfo) -> tuple[Any, None]:
    """Values stay text, for the settings to validate."""
    flag, kinds = f"--{name.replace('_', '-')}", list(_kinds(field.annotation))
    if kinds == [bool]:
        names = flag if field.default is False else f"{flag}/--no-{flag[2:]}"
        return Annotated[bool | None, option(field.description, names)], None
    choices = "|".join(kind for kind in kinds if isinstance(kind, str))
    metavar = choices or _METAVARS.get(kinds[0], "TEXT")
    default = "" if field.is_required() else _shown(field.default)
    text = f"{field.description} [default: {default}]" if default else field.description
    return Annotated[str | None, option(text, flag, metavar=metavar)], None


def _kinds(annotation: Any) -> Iterator[Any]:
    """The plain types, or the choices, within an annotation."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        yield from parts
    elif origin:
        for part in parts[:1] if origin is Annotated else parts:
            yield from _kinds(part)
    elif annotation is not type(None):
        yield annotation


def _shown(default: Any) -> str:
    if isinstance(default, list | tuple):
        return ",".join(map(_shown, default))
    if isinstance(default, float) and default < 1 and round(255 * default, 9).is_integer():
        return f"{255 * default:g}/255"
    return "" if default is None else str(default)


Device = Annotated[str | None, option(CallSettings.model_fields["device"].description)]
Json = Annotated[bool, option("Print JSON.", "--json")]
