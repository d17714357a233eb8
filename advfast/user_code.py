"""A user's code, named as `FILE.py:NAME`, and the rule on who may name it.

A command line or a Python caller may. What reads names from a file works within `only_code`.
"""

import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from advfast.errors import InputError
from advfast.storage import digest

_OBJECT = re.compile(r"(?s)(?P<file>.+\.py)(?::(?P<name>\w*))?")
_LIBRARIES = ("advfast", "torch", "builtins", "abc")
OWN = "own "  # what a stored recipe puts before the name of a user's loss or network
_allowed: ContextVar[frozenset[Path] | None] = ContextVar("allowed", default=None)


@contextmanager
def only_code(files: Iterable[str | Path] = ()) -> Iterator[None]:
    """In this block, no code is loaded but that in `files`."""
    token = _allowed.set(frozenset(Path(file).resolve() for file in files))
    try:
        yield
    finally:
        _allowed.reset(token)


def check_may_run(file: Path) -> None:
    if (allowed := _allowed.get()) is not None and file.resolve() not in allowed:
        raise InputError(
            f"{file} can run code, so it is loaded only where you name it yourself, and never for"
            " a study file or a stored run alone. For a study that you trust, give it with --code"
        )
    if not file.is_file():
        raise InputError(f"there is no file {file}")


def names_object(spec: object) -> bool:
    return isinstance(spec, str | Path) and bool(_OBJECT.fullmatch(str(spec).strip()))


def resolved(given: Any) -> Any:
    """The object that `FILE.py:NAME` stands for. Anything else is returned as it is."""
    if not names_object(given):
        return given
    found = _OBJECT.fullmatch(str(given).strip())
    assert found
    file = Path(found["file"])
    check_may_run(file)
    if not found["name"]:
        raise InputError(f"say what to take from {file}, as {file}:NAME")
    try:
        return getattr(_imported(file.resolve(), digest(file)), found["name"])
    except AttributeError:
        raise InputError(f"{file} defines no {found['name']}") from None


@cache
def _imported(file: Path, content: str) -> ModuleType:
    """As for a script, the modules beside it can be imported."""
    name = f"advfast_user_{digest([str(file), content])}"
    sys.modules[name] = module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(name, file)  # type: ignore[arg-type]
    )
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    try:
        # Compiled here: Python's own cache misses an edit of the same length within a second.
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:  # such as from a script's own argparse
        raise InputError(f"{file} fails when it is imported: {error!r}") from error
    return module


def name_of(code: Any) -> str:
    """What tables call a function, a class or an object."""
    name = getattr(getattr(code, "func", code), "__name__", type(code).__name__)  # or a partial's
    return name.strip("<>")


def distinct(names: list[str]) -> list[str]:
    """Two modules of one class, or two lambdas, would otherwise share a row or a column."""
    repeats = [names[:index].count(name) for index, name in enumerate(names)]
    return [f"{name} ({n + 1})" if n else name for name, n in zip(names, repeats, strict=True)]


def code_digest(code: Any) -> str:
    """Hash the source of a function, class or object, and the numbers and texts that it holds."""
    if isinstance(code, partial):
        return digest(
            [code_digest(code.func), _constants(dict(enumerate(code.args)) | code.keywords)]
        )
    if inspect.isfunction(code):
        try:
            source = inspect.getsource(code)
        except OSError:  # such as one typed at the prompt
            source = code.__code__.co_code.hex() + _constants(
                dict(enumerate(code.__code__.co_consts))
            )
        used = inspect.getclosurevars(code)
        return digest([source, _constants({**used.globals, **used.nonlocals})])
    kind = code if isinstance(code, type) else type(code)
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]
    members = {name: value for base in reversed(own) for name, value in vars(base).items()}
    methods = [code_digest(value) for value in members.values() if inspect.isfunction(value)]
    return digest(
        [name_of(code), methods, _constants(members | dict(getattr(code, "__dict__", {})))]
    )


def _constants(values: Mapping[Any, Any]) -> str:
    plain = {str(k): v for k, v in values.items() if isinstance(v, int | float | str)}
    return repr(sorted((name, value) for name, value in plain.items() if name[:1] != "_"))
