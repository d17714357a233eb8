"""A study's TOML file."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from advfast.eps import parse_eps
from advfast.errors import InputError
from advfast.models.preprocessing import split_names, split_options

SHIPPED = Path(__file__).parent / "configs"

Item = TypeVar("Item")


def _distinct(items: list[Any]) -> list[Any]:
    return [item for index, item in enumerate(items) if item not in items[:index]]


# One value stands for a list of one.
Several = Annotated[
    list[Item],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    AfterValidator(_distinct),
]
Eps = Annotated[float, BeforeValidator(lambda value: parse_eps(str(value)))]
Name = Annotated[str, AfterValidator(lambda name: name.strip().lower())]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class _Timed(_Section):
    epochs: float | None = None
    steps: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    precision: str = "auto"

    def over(self, shared: "_Timed") -> dict[str, Any]:
        """These settings, and else the shared ones. A length replaces one of any unit."""
        units = {"epochs", "steps", "minutes"}
        replaced = units if units & self.model_fields_set else set()
        return {k: v for k, v in shared.given().items() if k not in replaced} | self.given()


class Training(_Timed):
    recipe: Name = "paper"
    max_images: int | None = None
    snapshots: bool = False
    accumulate: int = 1
    eps: Eps | None = None
    loss: Name | None = None
    views: Name | None = None
    strength: float | None = None
    crop: float | None = None
    fade: float | None = None
    generator: Name | None = None
    width: int | None = None
    lr: float | None = None


class Method(Training):
    method: Name
    iterations: int | None = None
    training_sets: Several[str] | None = None


class TransferStudy(_Section):
    kind: Literal["transfer"] = "transfer"
    methods: Several[
        Annotated[Method, BeforeValidator(lambda m: {"method": m} if isinstance(m, str) else m)]
    ]
    surrogates: Several[str]
    targets: Several[int | str]
    seeds: Several[int] = [0]
    training_sets: Several[str] | None = None
    target_data: str | None = None
    train: Training = Training()
    data: str
    labels: str | None = None
    max_images: int | None = None
    skip_unreadable: bool = False
    check_accuracy: bool = True
    victims: Several[str]
    defences: list[str] = []
    adapt: bool = False
    eps: Several[Eps] = [16 / 255]
    quality: bool = False
    precision: str = "fp32"


class Hashing(_Timed):
    bits: int = 32
    backbone: str = "resnet50"
    fine_tune: bool = False


class RetrievalAttack(_Timed):
    methods: Several[Name] = ["regenet"]
    eps: Eps = 8 / 255
    text_eps: Eps = 0.05
    words: int | None = None
    modalities: Several[Name] = ["image", "text"]
    query_labels: Several[Name] = ["given", "inferred"]
    iterations: Several[int] = [1, 10, 100]
    max_queries: int | None = None
    gcn: bool = True
    label_network: bool = True


class DataSet(_Section):
    path: str
    split: str | None = None


class RetrievalStudy(_Section):
    kind: Literal["retrieval"]
    data: Several[
        Annotated[DataSet, BeforeValidator(lambda d: {"path": d} if isinstance(d, str) else d)]
    ]
    models: Several[Literal["dcmh", "cmhh"]]
    seeds: Several[int] = [0]
    train: Hashing = Hashing()
    attacks: dict[str, RetrievalAttack] = Field(min_length=1)


def read_config(config: str | Path) -> TransferStudy | RetrievalStudy:
    path = Path(config) if Path(config).is_file() else SHIPPED / f"{config}.toml"
    if not path.is_file():
        names = ", ".join(sorted(file.stem for file in SHIPPED.glob("*.toml")))
        raise InputError(f"{config} is neither a file nor a shipped study: {names}")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
        kind = RetrievalStudy if table.get("kind") == "retrieval" else TransferStudy
        return kind.model_validate(table)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise InputError(f"{path}: {'; '.join(problems)}") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None


def located(spec: str, root: Path) -> str:
    """`NAME=FILE`, or an ensemble of them, with each file taken from `root`."""
    parts = []
    for part in split_names(spec):
        named, _ = split_options(part)
        name, sign, file = named.partition("=")
        parts.append(part.replace(named, f"{name}={root / file.strip()}", 1) if sign else part)
    return ",".join(parts)


def slug(*parts: object) -> str:
    """A readable and safe start for a folder's name."""
    return "-".join(re.findall(r"[a-z0-9_]+", " ".join(map(str, parts)).lower()))[:80]
