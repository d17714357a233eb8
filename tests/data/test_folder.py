import random
from pathlib import PurePath

import numpy as np
import pytest

from advfast.data.classes import class_index
from advfast.data.folder import ImageFolder
from advfast.data.labels import check_not_shifted
from advfast.errors import InputError
from tests.toys import write_images


@pytest.mark.parametrize(
    "label", [24, "24", " 24.0", "2.4E+01", "n01622779", "great grey owl", "Great_Gray-Owl"]
)
def test_spellings_of_a_class(label):
    assert class_index(label, 1000) == 24


@pytest.mark.parametrize(
    ("label", "classes", "message"),
    [
        (1000, 1000, "outside 0 to 999"),
        (-1, 1000, "outside"),
        ("crane", 1000, "several classes"),
        ("goldfsh", 1000, "did you mean 'goldfish'"),
        ("goldfish", 10, "has no names"),
    ],
)
def test_bad_classes(label, classes, message):
    with pytest.raises(InputError, match=message):
        class_index(label, classes)


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        ([""], 1000, None),
        (["images"], 1000, None),
        (["n01622779"], 1000, [24]),
        (["n01443537", "n01622779"], 1000, [1, 24]),
        (["10", "9"], 1000, [10, 9]),
        (["goldfish", "tench"], 1000, [1, 0]),
        (["cat", "dog"], 2, [0, 1]),
        (["n01443537", "n01622779"], 2, [0, 1]),
    ],
)
def test_labels_from_folders(tmp_path, folders, classes, expected):
    write_images(tmp_path, [f"./{folder}/a.png" for folder in folders])
    assert ImageFolder(tmp_path).labels(classes) == expected


@pytest.mark.parametrize(
    ("folders", "classes", "message"),
    [
        (["cat", "dog"], 1000, "cannot match"),
        (["cat", "dog"], 3, "cannot match"),
        (["", "0"], 2, "outside them"),
        (range(11), 11, "ambiguous"),
    ],
)
def test_folders_are_never_guessed(tmp_path, folders, classes, message):
    write_images(tmp_path, [f"./{folder}/a.png" for folder in folders])
    with pytest.raises(InputError, match=message):
        ImageFolder(tmp_path).labels(classes)


@pytest.mark.parametrize(
    "text",
    [
        "image,label\nimages/a.png,24\nimages/b.JPG,1\n",
        "ImageId,TrueLabel,TargetClass\nb,2,9\na,25,9\nabsent,1,1\n",
        "\ufeffMy labels\r\n\r\nFile ; CLASS\r\nA.PNG;24,0\r\n;\r\nimages\\b.jpg; 1\r\n",
        'label\tfilename\n"great grey owl"\ta\nn01443537\t./images/b\n',
        "ImageId,PredictionString\nb,n01443537 1 2 3 4 \na,n01622779 5 6 7 8 n01622779 1 1 9 9 \n",
        "a.png 24\nb.JPG 1\n",
        "\ufeffMy own labels\r\n\r\nname  index\r\nb   n01443537\r\n# a 3\r\na 24 \r\n",
        "image TrueLabel\na 25\nb 2",
        '"a.png";24,0;\n;;\n"b.JPG";1,0;\n',
        "name,index\na,24\nb,1\n",
    ],
)
def test_labels_from_a_table(tmp_path, text):
    write_images(tmp_path, ["images/a.png", "images/b.JPG"])
    (tmp_path / "labels.CSV").write_bytes(text.encode())
    assert ImageFolder(tmp_path).labels(1000) == [24, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,label\nx/a,1\n", "no label for y/a.png"),
        (b"image,label\na,1\n", "could mean x/a.png or y/a.png"),
        (b"image,label\nx/a,1\nx/a,2\n", "row 3.*two different"),
        (b"image,label\n\nx/a,1000\n", "row 3, column 'label'"),
        (b"ImageId,TrueLabel\nx/a,0\n", "outside 1 to 1000"),
        (b"image,label\nx/a,1,5\n", "row 2: 3 cells"),
        (b"image,label,Label\n", "two columns"),
        (b"x/a,1\n", "no label for y/a.png"),
        (b"image,width\nx/a,1\ny/a,2\n", "header row"),
        (b"image target\nx/a 1\ny/a 2\n", "header row"),
        (b"index,image,score\n0,x/a,1\n1,y/a,2\n", "header row"),
        (b"x/a,NaN\ny/a,2\n", "row 1 is neither"),
        (b"image,label\n,1\n", "row 2.*name is missing"),
        (b"490\n361\n", "lines of `name index`"),
        (b"x/a 1\ny/a 1000\n", "row 2.*count from 1"),
        (b"x/a 1\ny/a\n", "row 2"),
        (b"ImageId,PredictionString\nx/a,n01443537 1 2 3 4 n01622779 1 2 3 4\n", "one class"),
        (b'image,label\n"x/a,1\ny/a,2\n', "row 2: check its quotes"),
        (b"image,label\n\xe9,1\n", "UTF-8"),
    ],
)
def test_bad_tables(tmp_path, content, message):
    write_images(tmp_path, ["x/a.png", "y/a.png"])
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        ImageFolder(tmp_path).labels(1000)


def test_listing_and_output_names(tmp_path):
    write_images(tmp_path, ["a.jpg", "a.png", "a.jpg.png", "é/B.JPEG", "._a.jpg", ".cache/c.png"])
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "é/up").symlink_to(tmp_path)
    folder = ImageFolder(tmp_path)
    assert folder.names == ["a.jpg", "a.jpg.png", "a.png", "é/B.JPEG"]
    assert folder.png_names() == ["a.jpg.png", "a.jpg.png.png", "a.png.png", "é/B.png"]


def test_real_labels(real_data):
    assert ImageFolder(real_data / "imagenet").labels(1000) == list(range(1000))
    nips = ImageFolder(real_data / "nips2017")
    by_name = dict(zip(nips.names, nips.labels(1000), strict=True))
    assert [label for name, label in by_name.items() if "0c7ac4a8c9dfa802" in name] == [305]


def test_subsets_are_seeded_nested_and_labelled(tmp_path):
    pets = ["cat", "dog", "eel"]
    write_images(tmp_path, [f"{pet}/{n}.png" for pet in pets for n in range(5)], (2, 2))
    smaller = set()
    for count in range(1, 17):
        folder = ImageFolder(tmp_path, max_images=count, seed=3)
        assert len(folder) == min(count, 15)
        assert smaller <= (smaller := set(folder.names))
        assert folder.names == sorted(smaller)
        assert folder.labels(3) == [pets.index(name[:3]) for name in folder.names]
    assert len({tuple(ImageFolder(tmp_path, max_images=7, seed=s).names) for s in (0, 1, 0)}) == 2
    with pytest.raises(InputError, match="at least 1"):
        ImageFolder(tmp_path, max_images=0)


def test_a_part_keeps_its_labels_and_output_names(tmp_path):
    folder = ImageFolder(write_images(tmp_path, ["cat/a.png", "dog/a.jpg", "dog/a.png"]))
    part = folder.select([2])
    assert (part.labels(2), part.png_names(), len(folder)) == ([1], ["dog/a.png.png"], 3)
    assert (part.read(0, 32) == folder.read(2, 32)).all()
    with pytest.raises(InputError, match="none of the images"):
        folder.select([])


def test_names_in_a_list(tmp_path):
    write_images(tmp_path / "val", ["cafe\u0301.jpg", "img 1.png", "x, y.png", "z.png"])
    text = "x, y.png 3\ncaf\u00e9.jpg 0\nimg 1 2\nval/z.png 1\n"
    (tmp_path / "val.txt").write_text(text, encoding="utf-8")
    assert ImageFolder(tmp_path / "val").labels(4, tmp_path / "val.txt") == [0, 2, 3, 1]


def test_output_names_never_clash(tmp_path):
    draw = random.Random(0)
    parts = [f"a{one}{two}" for one in ("", ".png", ".jpg") for two in (".png", ".jpg")]
    for trial in range(150):
        root = tmp_path / str(trial)
        for part in draw.sample(parts, draw.randint(1, len(parts))):
            path = root / part / "b.jpg" if draw.random() < 0.3 else root / part
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        folder = ImageFolder(root)
        outputs = set(map(PurePath, folder.png_names()))
        assert len(outputs) == len(folder)
        assert not outputs & {output.parent for output in outputs}


@pytest.mark.parametrize(("shift", "fix"), [(1, "subtracted from"), (-1, "added to")])
@pytest.mark.parametrize(("classes", "accuracy"), [(1000, 0.35), (10, 0.9), (2, 1)])
def test_labels_that_are_off_by_one(shift, fix, classes, accuracy):
    draw = np.random.default_rng(0)
    labels, guesses = draw.integers(0, classes, (2, 200))
    predictions = np.where(draw.random(200) < accuracy, labels, guesses)
    check_not_shifted(predictions, labels)
    with pytest.raises(InputError, match=f"off by one: net gets .* of 200 .* 1 {fix}"):
        check_not_shifted(predictions, labels + shift, "net")


def test_a_poor_model_is_not_blamed_on_the_labels():
    draw = np.random.default_rng(0)
    for classes in (2, 4, 10, 1000):
        for count in (1, 5, 30, 300):
            assert check_not_shifted(*draw.integers(0, classes, (2, count))) is None
    assert check_not_shifted([3] * 100, [2] * 100) is None
    assert check_not_shifted([3] * 100, [2] * 80 + [1] * 20) is None


@pytest.mark.parametrize(
    "text",
    [
        "a.png\tn01622779\t3\t8\t50\t61\nb.JPG\tn01443537\t0\t0\t9\t9\n",
        "a n01622779 3 8 50 61\nb n01443537 0 0 9 9\n",
        "a.png 24 great grey owl\nb.JPG 1 goldfish\n",
        "a.png,great grey owl,9\nb.JPG,1E+00,9\n",
        "a,24,0.93\nb,1,0.5\n",
        "a.png;640;n01622779\nb.JPG;480;n01443537\n",
        "file width label\na.png 640 24\nb.JPG 480 1\n",
    ],
)
def test_lists_with_further_columns(tmp_path, text):
    write_images(tmp_path, ["a.png", "b.JPG"])
    (tmp_path / "list.txt").write_text(text)
    assert ImageFolder(tmp_path).labels(1000, tmp_path / "list.txt") == [24, 1]


def test_columns_of_0_and_1_are_one_hot_or_refused(tmp_path):
    folder, file = ImageFolder(write_images(tmp_path, ["a.png", "b.png"])), tmp_path / "list.txt"
    file.write_text("a.png 0 0 1\nb.png 1 0 0\n")
    assert folder.labels(3, file) == [2, 0]
    for text in ("a.png 0 1 1\nb.png 1 0 0\n", "a.png 0 1\nb.png 1 0\n", "a w h\na.png 2 1\n"):
        file.write_text(text)
        with pytest.raises(InputError, match=r"columns of 0 and 1|is neither"):
            folder.labels(3, file)


@pytest.mark.parametrize(
    "parts", ["train val", "Train Test Valid", "seg_train seg_test", "train2017 val2017 extra"]
)
def test_the_parts_of_a_data_set_are_not_classes(tmp_path, parts):
    write_images(tmp_path, [f"{part}/cat/a.png" for part in parts.split()])
    with pytest.raises(InputError, match="not classes: give one of them"):
        ImageFolder(tmp_path).labels(len(parts.split()))


def test_train_can_be_a_class(tmp_path):
    write_images(tmp_path, ["oval/a.png", "test_tube/a.png", "train/a.png"])
    assert ImageFolder(tmp_path).labels(3) == [0, 1, 2]
