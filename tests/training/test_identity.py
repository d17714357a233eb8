import pytest
import torch

from advfast import storage
from advfast.training.identity import differences, probe


def test_a_large_folder_is_known_by_every_size_and_some_contents(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SAMPLED_FILES", 2)
    paths = [tmp_path / str(index) for index in range(6)]

    def fingerprint(changes):
        for index, path in enumerate(paths):
            path.write_text(changes.get(index, "same"))
        return storage.files_fingerprint(paths)

    usual = fingerprint({})
    assert all(fingerprint({index: "longer"}) != usual for index in range(6))
    assert [index for index in range(6) if fingerprint({index: "else"}) != usual] == [0, 3]


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-3), (torch.bfloat16, 1e-2)])
def test_a_probe_bears_rounding_but_no_other_model(dtype, rounding):
    def settings(outputs):
        outputs[0, 0] = -torch.inf  # a masked class
        return {"model": probe(outputs.to(dtype))}

    for _ in range(20):
        outputs, noise = torch.randn(2, 2, 100)
        assert not differences(settings(outputs), settings(outputs + rounding * noise), ())
        changes = differences(settings(outputs), settings(outputs + 40 * rounding * noise), ())
        assert changes == ["model gives other outputs"]
