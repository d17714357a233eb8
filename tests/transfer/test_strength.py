"""The headline: a short training makes real models see the target."""

import pytest

from advfast.transfer import evaluate, train


@pytest.mark.slow
@pytest.mark.hub
def test_cbla_learns_against_a_real_model(real_data, tmp_path):
    attack = train(
        "cbla", data=real_data / "imagenet", target=245, surrogate="resnet50",
        steps=300, batch_size=2, out=tmp_path, progress=False,
    )  # fmt: skip
    trained, noise = evaluate(
        attack, "noise", data=real_data / "nips2017", victims="resnet50,densenet121", max_images=40,
        progress=False,
    )  # fmt: skip
    own, unseen = (victim.asr.value for victim in trained.victims)
    assert noise.black_box_mean == 0
    assert own >= 0.3
    assert unseen >= 0.15
