"""What an installed copy must hold."""

import ast
import subprocess
import sys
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


def test_every_module_is_shipped(tmp_path):
    root = Path(__file__).parents[1]
    steps = ["egg_info", "-e", tmp_path, "build_py", "-d", tmp_path]
    # Isolated as under pip, or our `kernels` would hide a setuptools plugin of that name.
    subprocess.run([sys.executable, "-I", "setup.py", "-q", *steps], cwd=root, check=True)

    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    kernels = {"kernels" / path for path in modules(root / "kernels")}
    assert modules(tmp_path / "advfast") == modules(root / "advfast") | kernels
