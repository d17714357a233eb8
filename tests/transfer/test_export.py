import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from advfast.errors import InputError
from advfast.transfer import export

_WITHOUT_ADVFAST = """
import sys
sys.modules["advfast"] = None
import torch
from safetensors.torch import load_file, save_file
images = load_file("images.safetensors")
programs = {name: torch.export.load(name + ".pt2").module() for name in sys.argv[1:]}
results = {f"{p} {n}": programs[p](x).contiguous() for p in programs for n, x in images.items()}
save_file(results, "results.safetensors")
"""


@pytest.mark.slow
def test_every_kind_of_generator_runs_without_advfast(quick_train, attack, tmp_path):
    attacks = {
        "delta": attack,
        "image": quick_train(generator="resnet"),
        "scaled": quick_train("gap"),
        "pattern": quick_train("pattern"),
    }
    images = {str(n): torch.randint(256, (n, 3, 21, 34)) / 255 for n in (1, 3)}
    save_file(images, tmp_path / "images.safetensors")
    for name, run in attacks.items():
        export(run.folder, tmp_path / f"{name}.pt2", eps=9 / 255, size=(21, 34))
    subprocess.run([sys.executable, "-c", _WITHOUT_ADVFAST, *attacks], cwd=tmp_path, check=True)
    results = load_file(tmp_path / "results.safetensors")
    for name, run in attacks.items():
        for count, clean in images.items():
            actual = results[f"{name} {count}"]
            assert 0 < (255 * (actual - clean)).round().abs().max() <= 9
            apart = (255 * (actual - run(clean, 9 / 255))).round().abs()
            assert apart.max() <= 1  # a value on the edge between two levels may round either way
            assert apart.mean() < 2e-3


def test_bad_input_is_refused_and_no_file_is_replaced(attack, tmp_path):
    path = export(attack, tmp_path / "new" / "owl.pt2")
    content, program = path.read_bytes(), torch.export.load(path).module()
    with pytest.raises(RuntimeError, match=r"lie in \[0, 1\]"):
        program(torch.full((1, 3, attack.size, attack.size), 200.0))
    for out, options, message in [
        (path, {}, "exists already"),
        (tmp_path / "owl.pt", {}, ".pt2"),
        (tmp_path / "owl.pt2", {"eps": 16}, "/255"),
        (tmp_path / "owl.pt2", {"size": 0}, "size"),
    ]:
        with pytest.raises(InputError, match=message):
            export(attack, out, **options)
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path.parent]
