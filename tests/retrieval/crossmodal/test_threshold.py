from dataclasses import replace

import pytest

from advfast.errors import InputError
from advfast.retrieval.crossmodal import attack


def test_sigmoid_outputs_take_the_threshold_that_the_error_asks_for(encoders, pairs, tmp_path):
    options = {"data": pairs, "iterations": [12], "query_labels": "given", "text_eps": 0.4}
    sigmoid = replace(
        encoders,
        image=lambda x: encoders.image(x).sigmoid(),
        text=lambda x: encoders.text(x).sigmoid(),
    )
    with pytest.raises(InputError, match="give a threshold"):
        attack("pgd", sigmoid, out=tmp_path / "c", **options)
    plain = attack("pgd", encoders, out=tmp_path / "a", **options)
    centred = attack("pgd", sigmoid, out=tmp_path / "b", threshold=0.5, **options)
    for ours, theirs in zip(centred.tasks, plain.tasks, strict=True):
        assert ours.clean == theirs.clean
        assert ours.rows[0].map < 0.6
