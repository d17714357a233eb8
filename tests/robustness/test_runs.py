import json
import os
import signal

import pytest
import torch

from advfast.errors import InputError
from advfast.robustness import ledger, read_audit
from tests.robustness.models import Linear, audit, data
from tests.training.conftest import on_ranks as on_ranks

OPTIONS = {"eps": [2 / 255, 6 / 255], "count": 20, "precision": "fp32"}
calls = {"left": -1, "made": 0}


def counting(x):
    calls["left"] -= 1
    calls["made"] += 1
    if calls["left"] == 0:
        os.kill(os.getpid(), signal.SIGINT)
    return x


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(ledger, "_SHARING_SECONDS", 0)
    model = Linear(5, counting)
    calls["made"] = 0
    whole, total = audit(model, **OPTIONS), calls["made"]
    for _ in range(3):
        calls["left"] = total // 4
        with pytest.raises(KeyboardInterrupt):
            audit(model, out=tmp_path, **OPTIONS)
    with pytest.raises(InputError, match="no finished audit"):
        read_audit(tmp_path)
    calls["made"] = 0
    for result in audit(model, out=tmp_path, **OPTIONS), read_audit(tmp_path):
        assert result == whole
        assert torch.equal(result.adversarial, whole.adversarial)
    assert calls["made"] < total


def test_a_folder_holds_one_audit(tmp_path):
    options = {"out": tmp_path, "eps": 30 / 255}
    with pytest.raises(InputError, match="order"):
        audit(Linear(), data=(data()[0], (data()[1] + 2) % 5), **options)
    first = audit(Linear(), **options)
    first.adversarial.zero_()
    again = audit(Linear(), **options)
    assert again == first
    assert again.adversarial.min() > 0
    assert json.loads((tmp_path / "audit.json").read_text())["format_version"] == 1
    for model, changes, message in [
        (Linear(), {"eps": 0.2}, "eps"),
        (Linear(), {"count": 50}, "data"),
        (Linear(5, torch.sqrt), {}, "other outputs"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(model, **options | changes)
    (tmp_path / "adversarial.npy").unlink()
    with pytest.raises(InputError, match="missing"):
        audit(Linear(), **options)
    assert audit(Linear(), eps=30 / 255, keep_images=False).adversarial is None


def audit_in(folder):
    result = audit(Linear(), out=folder, **OPTIONS)
    assert result.broken_at == read_audit(folder).broken_at


@pytest.mark.slow
def test_ranks_share_the_images(on_ranks, tmp_path):
    assert on_ranks(3, audit_in, tmp_path) == [None] * 3
    alone, shared = audit(Linear(), **OPTIONS), read_audit(tmp_path)
    assert shared == alone
    assert torch.equal(shared.adversarial, alone.adversarial)
