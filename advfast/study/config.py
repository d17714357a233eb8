"""A study's TOML file. Its sections are the settings of `train`, `evaluate` and `attack`."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from advfast.errors import InputError
from advfast.models.preprocessing import split_names, split_options
from advfast.models.programs import is_program
from advfast.settings.base import Name, OrCode, Seed, Settings, Several
from advfast.settings.retrieval import AttackMethods, HashingSettings, QuerySettings
from advfast.settings.training import UNITS
from advfast.settings.transfer import Iterations, MethodSettings, ScoringSettings

SHIPPED = Path(__file__).parent / "configs"


def _short_for(key: str) -> BeforeValidator:
    """A bare text stands for a table with only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class MethodEntry(MethodSettings):
    method: Annotated[Name, OrCode]
    iterations: Iterations | None = None
    training_sets: Several[str] | None = None

    def over(self, shared: MethodSettings) -> dict[str, Any]:
        """Options for `train`: these, and else the shared ones. A length replaces any other."""
        replaced = UNITS if self.model_fields_set & set(UNITS) else ()
        return {k: v for k, v in _given(shared).items() if k not in replaced} | _given(self)


def _given(section: MethodSettings) -> dict[str, Any]:
    """The batch size comes first in a recipe's title, and runs are named by a digest of that."""
    return dict(sorted(section.given(MethodSettings).items(), key=lambda x: x[0] != "batch_size"))


class TransferStudy(ScoringSettings):
    kind: Literal["transfer"] = "transfer"
    methods: Several[Annotated[MethodEntry, _short_for("method")]]
    surrogates: Several[str]
    targets: Several[int | str]
    seeds: Several[Seed] = [0]
    training_sets: Several[str] | None = None
    target_data: str | None = None  # only for the methods that need it
    train: MethodSettings = MethodSettings()
    # Python takes objects for these.
    data: str
    labels: str | None = None
    victims: Several[str]
    defences: list[str] = []


class AttackEntry(QuerySettings):
    methods: AttackMethods = ["regenet"]


class DataEntry(Settings):
    path: str
    split: str | None = None


class RetrievalStudy(Settings):
    kind: Literal["retrieval"]
    data: Several[Annotated[DataEntry, _short_for("path")]]
    models: Several[Literal["dcmh", "cmhh"]]
    seeds: Several[Seed] = [0]
    train: HashingSettings = HashingSettings()
    attacks: dict[str, AttackEntry] = Field(min_length=1)


def read_config(config: str | Path) -> TransferStudy | RetrievalStudy:
    path = Path(config) if Path(config).is_file() else SHIPPED / f"{config}.toml"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in SHIPPED.glob("*.toml")))
        raise InputError(f"{config} is neither a file nor a shipped study: {names}")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        return (RetrievalStudy if table.get("kind") == "retrieval" else TransferStudy).of(table)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None


def located(spec: str, root: Path) -> str:
    """A model, an ensemble or a defence, with each file that it names taken from `root`."""
    parts = []
    for part in split_names(spec):
        named, _ = split_options(part)
        name, sign, value = named.partition("=")
        name = str(root / name.strip()) if is_program(name) else name
        value = value if not sign or value.strip().isdecimal() else str(root / value.strip())
        parts.append(part.replace(named, name + sign + value, 1))
    return ",".join(parts)


def slug(*parts: object) -> str:
    """A readable and safe start for a folder's name."""
    return "-".join(re.findall(r"[a-z0-9_]+", " ".join(map(str, parts)).lower()))[:80]
