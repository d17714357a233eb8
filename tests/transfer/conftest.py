import pytest

from advfast.transfer import train
from tests.toys import colour_classifier, write_images


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Noise, which the colour classifier calls class 3: 7 of 10 labels agree with it."""
    names = [f"3/{index}.png" for index in range(7)] + ["0/a.png", "0/b.bmp", "1/a.png"]
    return write_images(tmp_path_factory.mktemp("photos"), names)


@pytest.fixture(scope="session")
def quick_train(photos, tmp_path_factory):
    def run(method="cbla", **options):
        defaults = {"target": 0, "surrogate": colour_classifier(), "steps": 2, "recipe": "paper"}
        defaults |= {"data": photos} | ({} if method == "pattern" else {"width": 2})
        out = tmp_path_factory.mktemp("run")
        return train(method, out=out, progress=False, **defaults | options)

    return run


@pytest.fixture(scope="session")
def attack(quick_train):
    return quick_train(recipe="fast", steps=80, precision="fp32")
