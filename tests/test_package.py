"""What an installed copy must hold."""

import ast
import tomllib
from pathlib import Path

import pytest

import advfast

PACKAGE = Path(advfast.__file__).parent


@pytest.mark.parametrize("name", ["_C", "_cuda"])
def test_the_stubs_name_all_that_an_extension_has(name):
    module = pytest.importorskip(f"advfast.{name}")
    nodes = ast.walk(ast.parse((PACKAGE / f"{name}.pyi").read_text()))
    stubbed = {getattr(node, "asname", None) or getattr(node, "name", None) for node in nodes}
    assert {name for name in vars(module) if not name.startswith("_")} <= stubbed


def test_every_package_is_shipped():
    config = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    folders = (path.parent.relative_to(PACKAGE.parent) for path in PACKAGE.rglob("__init__.py"))
    found = {".".join(folder.parts) for folder in folders} | {"advfast.kernels"}
    assert found == set(config["tool"]["setuptools"]["packages"])
