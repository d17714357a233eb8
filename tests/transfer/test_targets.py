import numpy as np
import pytest
import torch
from PIL import Image

from advfast.errors import InputError
from advfast.transfer import Attack, evaluate, export, generate, summarise
from advfast.transfer.targets import target_indices
from tests.toys import SIZE, colour_classifier, read_pixels

TARGETS = [2, 0, 1]


@pytest.fixture(scope="module")
def several(quick_train):
    return quick_train(recipe="fast", target="2,0,1", steps=80, tile=12, window=16)


def scored(*runs, photos, **options):
    return evaluate(*runs, data=photos, victims=colour_classifier(2), progress=False, **options)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("24,99,245", [24, 99, 245]),
        (" 24, 0, ", [24, 0]),
        ("goose, great grey owl,n02108915", [99, 24, 245]),
        ("great grey owl, great gray owl, Strix nebulosa", [24]),
        ([24, "goose"], [24, 99]),
        (range(2), [0, 1]),
        (np.int64(3), [3]),
        (torch.tensor([3, 4]), [3, 4]),
        (None, [None]),
        ("None", [None]),
    ],
)
def test_targets_as_users_type_them(given, expected):
    assert target_indices(given, 1000) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("99,goose", "more than once"),
        ("1,none", "untargeted"),
        ([], "not 0"),
        (range(1001), "1,000"),
        ("1,1000", "outside"),
        ("gooze,24", "did you mean"),
    ],
)
def test_bad_targets(given, message):
    with pytest.raises(InputError, match=message):
        target_indices(given, 1000)


def test_one_generator_reaches_each_target(several, photos):
    results = scored(several.folder, photos=photos)
    assert [(r.target, r.black_box_mean) for r in results] == [(t, 1) for t in TARGETS]
    (summary,) = summarise(results)
    assert summary.setting.recipe.endswith(", 3 targets")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("cbla", {"width": 8, "lr": 0.02, "eps": 32 / 255, "batch_size": 3, "views": "none"}),
        ("pattern", {"batch_size": 3}),
        ("pattern", {"recipe": "fast", "batch_size": 2}),
    ],
)
def test_other_recipes_and_small_batches(quick_train, photos, method, options):
    attack = quick_train(method, target=TARGETS, steps=60, **options)
    assert [r.black_box_mean for r in scored(attack, photos=photos, eps=32 / 255)] == [1, 1, 1]


def test_evaluate_chooses_and_baselines_follow(several, photos):
    for runs, target, expected in [
        ([several], "1,2", [1, 2]),
        ([several.aimed(0)], None, [0]),
        ([several, "noise"], ..., TARGETS * 2),
        ([several, "noise"], None, [*TARGETS, None]),
        ([several, "noise"], 1, [1, 1]),
    ]:
        given = {} if target is ... else {"target": target}
        assert [r.target for r in scored(*runs, photos=photos, **given)] == expected


def test_generate_and_export_take_one(several, photos, tmp_path):
    options = {"data": photos, "target": 1, "progress": False, "clean_out": tmp_path / "clean"}
    path, *_ = generate(several.folder, out=tmp_path / "made", **options)
    clean = read_pixels(tmp_path / "clean" / path.relative_to(tmp_path / "made"))[None] / 255
    program = torch.export.load(export(several.folder, tmp_path / "one.pt2", target=1)).module()
    for images in (read_pixels(path)[None] / 255, program(clean)):
        torch.testing.assert_close(images, several.aimed(1)(clean), atol=1.01 / 255, rtol=0)
        assert colour_classifier().module.eval()(images).argmax() == 1


def test_no_target_is_chosen_silently(several, photos, tmp_path):
    for work in (
        lambda: Attack(several.folder)(torch.rand(1, 3, SIZE, SIZE)),
        lambda: generate(several, data=photos, out=tmp_path / "made"),
        lambda: export(several, tmp_path / "one.pt2"),
        lambda: scored(several, photos=photos, saved=photos),
    ):
        with pytest.raises(InputError, match="choose one of 2,0,1"):
            work()
    with pytest.raises(InputError, match="2,0,1, not 3"):
        several.aimed(3)
    assert not list(tmp_path.iterdir())


def test_baselines_take_one_target(quick_train):
    with pytest.raises(InputError, match="gap takes one target"):
        quick_train("gap", target=TARGETS)


def test_tiles_start_from_the_photos_that_show_their_targets(quick_train, tmp_path):
    rows = np.arange(SIZE)[:, None].repeat(SIZE, 1) // 4 % 2
    for name, stripes, channel in [("0/a", rows.T, 2), ("0/b", rows, 0), ("1/a", rows.T, 1)]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pixels = (200 * stripes[..., None] * np.eye(3)[channel]).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    options = {"recipe": "fast", "steps": 1, "target_data": tmp_path}
    attack = quick_train(target=[0, 1], **options)
    assert attack.recipe.endswith("from photos")
    for target, across in [(0, 2), (1, 3)]:
        images = attack.aimed(target)(torch.full((1, 3, SIZE, SIZE), 0.5))
        assert images.std(across).mean() > 3 * images.std(5 - across).mean()
    with pytest.raises(InputError, match="no images of the target class 2"):
        quick_train(target=[0, 2], **options)
    with pytest.raises(InputError, match="untargeted"):
        quick_train(target=None, **options)
