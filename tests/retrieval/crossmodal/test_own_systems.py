"""Embeddings, victims, targets and data without labels."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from advfast.data.pairs import Pairs, load_pairs
from advfast.errors import InputError
from advfast.report.retrieval import retrieval_table
from advfast.results import read_result
from advfast.retrieval.crossmodal import Encoders, attack, evaluate, generate, train
from advfast.retrieval.crossmodal.results import AttackResult
from tests.retrieval import oracle
from tests.toys import read_pixels, write_images

QUICK = {"query_labels": "given", "iterations": 12, "progress": False}


def features(labelled=True):
    """Each pair's two sides are noisy copies of one point, near its class's centre."""
    random, labels = np.random.default_rng(0), np.arange(90) % 3
    points = 1.5 * random.normal(size=(3, 10))[labels] + random.normal(size=(90, 10))
    images, texts = points + 0.1 * random.normal(size=(2, 90, 10))
    return Pairs.from_arrays(images, texts, labels if labelled else None, split="20,70")


def linear(seed, width=24, outputs="embeddings"):
    weights = torch.randn(10, width, generator=torch.Generator().manual_seed(seed))
    return Encoders(*[lambda x: x @ weights.to(x.device)] * 2, outputs=outputs)


def by_sorting(model, pairs, queries, relevant):
    found, items = model.image(torch.tensor(queries)), torch.tensor(pairs.texts[pairs.database])
    order = torch.cosine_similarity(found[:, None], model.text(items), dim=2).argsort(1, True)
    ranked = np.take_along_axis(relevant, order.numpy(), 1)
    recall = [ranked[:, :k].any(1).mean() for k in (1, 5, 10)]
    return pytest.approx([np.mean([*map(oracle.average_precision, ranked)]), *recall])


@pytest.mark.parametrize("labelled", [True, False])
def test_embeddings_and_victims_score_the_saved_queries(tmp_path, labelled):
    pairs, model, victims = features(labelled), linear(0), [linear(1, 200), linear(2, 8, "codes")]
    methods = "regenet,pgd,dim,cmla,dacm"
    options = {"eps": 2, "modalities": "image", "steps": 60, "victims": victims}
    result = attack(methods, model, data=pairs, out=tmp_path, **options, **QUICK)
    (task,), relevant = result.tasks, pairs.query[:, None] == pairs.database
    if labelled:
        relevant = oracle.relevance(pairs.labels[pairs.query], pairs.labels[pairs.database])
    clean = pairs.image_features[pairs.query]
    assert [task.clean, *task.recall] == by_sorting(model, pairs, clean, relevant)
    for row in task.rows[:-1]:
        saved = np.load(tmp_path / f"queries/image-{row.method}-given.npz")["queries"]
        assert [row.map, *row.recall] == by_sorting(model, pairs, saved, relevant)
        first = row.victims[0]
        assert [first.map, *first.recall] == by_sorting(victims[0], pairs, saved, relevant)
        assert row.map < task.clean - (0 if row.method in ("cmla", "dacm") else 0.2)
    (alone,) = evaluate("noise", victims[1], data=pairs, modalities="image").tasks
    assert task.victims[1].clean.map == alone.clean
    table = retrieval_table(result)
    for part in ("embeddings by cosine", "R@10", "unseen victims", "own encoders (3) (codes)"):
        assert part in table
    assert ("own pair" in table) != labelled
    assert read_result(tmp_path / "results.json", AttackResult) == result


def test_embeddings_are_not_cut_to_their_signs_unasked():
    wide, narrow = linear(0, 512, None), linear(0, 16, None)
    unit = Encoders(*[lambda x: nn.functional.normalize(narrow.image(x))] * 2)
    for model in (wide, unit):
        with pytest.raises(InputError, match="say whether"):
            evaluate("noise", model, data=features())
    assert evaluate("noise", wide, data=features(), outputs="codes").outputs == "codes"


@pytest.mark.parametrize("outputs", ["codes", "embeddings"])
def test_targeted_attacks_reach_the_ceiling(tmp_path, outputs):
    pairs, model = features(), linear(0, outputs=outputs)
    options = {"eps": 6, "modalities": "image", "target": 2, "steps": 100}
    result = attack("regenet,dhta,pgd", model, data=pairs, out=tmp_path, **options, **QUICK)
    (task,) = result.tasks
    assert (result.target, task.queries) == ("class 2", (~pairs.labels[pairs.query, 2]).sum())
    assert task.t_map < 0.4 < 0.9 < task.ceiling
    assert min(row.t_map for row in task.rows[:-1]) > 0.85
    if outputs == "embeddings":
        saved = np.load(tmp_path / "queries/image-dhta-given.npz")["queries"]
        wanted = np.tile(pairs.labels[pairs.database, 2], (len(saved), 1))
        assert task.rows[1].t_map == pytest.approx(
            by_sorting(model, pairs, saved, wanted).expected[0]
        )
    assert "ceiling" in retrieval_table(result)
    assert (
        evaluate(tmp_path, model, data=pairs, **QUICK).tasks[0].rows[0].t_map == task.rows[0].t_map
    )
    with pytest.raises(InputError, match="trained for the target class 2"):
        evaluate(tmp_path, model, data=pairs, target=1)


@pytest.mark.parametrize(
    ("attacks", "options", "message"),
    [
        ("dhta", {}, "give a target"),
        ("pgd", {"target": "cat"}, "none of class 0"),
        ("pgd", {"target": 1, "data": features(False)}, "have none"),
        ("regenet", {}, "trained ReGeNet's folder"),
        ("pgd", {"victims": nn.Identity()}, "a model is Encoders"),
        ("pgd", {"threshold": 0.5}, "for codes"),
        ("pgd", {"data": 3}, "a path, Pairs or a Dataset"),
    ],
)
def test_mistakes(attacks, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(attacks, linear(0), **{"data": features()} | options)


def test_attack_is_train_evaluate_and_generate(encoders, pairs, tmp_path):
    options = {"data": pairs, "words": 2, "eps": "4/255", "steps": 3, "width": 2}
    whole = attack("regenet", encoders, out=tmp_path / "whole", **options)
    run = train("regenet", model=encoders, out=tmp_path / "run", **options)
    parts = evaluate(run, encoders, data=pairs)
    for ours, theirs in zip(parts.tasks, whole.tasks, strict=True):
        assert [(x.map, x.per) for x in ours.rows] == [(x.map, x.per) for x in theirs.rows]
    paths = generate(run.folder, data=pairs, out=tmp_path / "new")
    assert len(paths) == len(pairs.query) + 2
    for path in paths:
        twin = tmp_path / "whole/queries" / path.relative_to(tmp_path / "new")
        assert path.suffix == ".npz" or path.read_bytes() == twin.read_bytes()
    first, *rest = generate(run, data=pairs, out=tmp_path / "all", eps=1 / 255, all_rows=True)
    clean = torch.tensor(pairs.read_image(0, encoders.size)).permute(2, 0, 1)
    assert (len(rest), (read_pixels(first).int() - clean).abs().max()) == (len(pairs) + 1, 1)
    with pytest.raises(InputError, match="not empty"):
        generate(run, data=pairs, out=tmp_path / "all")
    with pytest.raises(InputError, match="need the model"):
        generate(run, data=pairs, out=tmp_path / "other", query_labels="inferred")
    with pytest.raises(InputError, match="regenet has no setting bits"):
        train("regenet", model=encoders, out=tmp_path / "other", bits=8, **options)


def test_only_the_attacked_modality_needs_a_gradient(encoders, pairs):
    model = replace(encoders, text=lambda x: encoders.text(x).detach().cpu().numpy())
    (task,) = evaluate("pgd", model, data=pairs, modalities="image", **QUICK).tasks
    assert task.rows[0].map < 0.6 < task.clean
    with pytest.raises(InputError, match="text encoder has no gradient"):
        evaluate("pgd", model, data=pairs)


def test_datasets():
    pixels = np.random.default_rng(0).integers(0, 256, (10, 8, 8, 3), np.uint8)
    captions, labels = 5 * ["a cat asleep", "a dog"], np.arange(10) % 2
    expected = Pairs.from_arrays(pixels, captions, labels)
    floats, classes = torch.tensor(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(labels)
    dicts = [
        {"Caption": text.split(), "img": Image.fromarray(image), "label": int(label), "id": 7}
        for image, text, label in zip(pixels, captions, labels, strict=True)
    ]
    for dataset in (dicts, zip(floats, captions, classes, strict=True)):
        found = load_pairs(dataset)
        assert (found.fingerprint(), found.captions) == (expected.fingerprint(), captions)
        assert np.array_equal(found.read_image(3, 8), pixels[3])
    ids = torch.arange(30).view(10, 3)
    found = load_pairs(torch.utils.data.TensorDataset(floats.flatten(1), ids))
    assert (found.classes, found.texts.tolist()) == ([], ids.tolist())


def test_an_image_with_several_captions_is_one_item(tmp_path):
    write_images(tmp_path, [f"{index}.png" for index in range(4)])
    rows = [f"{row // 2}.png,w{row // 2},{'test' if row > 1 else 'train'}" for row in range(8)]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,caption,split", *rows]))
    same = Encoders(*[lambda x: torch.ones(len(x), 4)] * 2, size=8, text_input="strings")
    result = evaluate("noise", same, data=tmp_path, outputs="embeddings", out=tmp_path / "out")
    assert [task.recall[0] for task in result.tasks] == pytest.approx([2 / 6, 1 / 3])
    assert result.tasks[1].recall[1] == 1
    assert json.loads((tmp_path / "out/results.json").read_text())["relevance"] == "pair"
