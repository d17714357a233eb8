import pytest

from advfast.data.classes import class_index
from advfast.data.folder import ImageFolder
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
        (b"x/a,1\n", "header row"),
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
