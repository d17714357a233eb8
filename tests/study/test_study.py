from html.parser import HTMLParser

import pytest
import timm
from safetensors.torch import save_file

from advfast.data.samples import write_pair_samples
from advfast.errors import InputError
from advfast.report.page import report
from advfast.study import run_study, transfer
from advfast.study.config import SHIPPED, read_config
from advfast.training.run import read_settings
from advfast.transfer.evaluation.store import read_evaluations, store
from advfast.transfer.methods.recipes import RECIPES
from tests.evaluations import made_up
from tests.toys import write_images

HOSTILE = "<img src=x onerror=alert(1)>"
CONFIG = f"""
methods = ["noise", {{ method = "MIM", iterations = 1 }}, "pattern"]
surrogates = "test_resnet=a.safetensors"
targets = [0, 1]
training_sets = ["{HOSTILE}"]
data = "held-out"
victims = ["test_resnet=a.safetensors", "test_resnet=b.safetensors"]
defences = ["jpeg"]
eps = ["8/255", 0.1]
[train]
recipe = "fast"
epochs = 2
snapshots = true
"""


@pytest.fixture
def study(tmp_path):
    for name in "ab":
        model = timm.create_model("test_resnet", num_classes=3)
        save_file(model.state_dict(), tmp_path / f"{name}.safetensors")
    write_images(tmp_path / HOSTILE, ["a.png", "b.png"])
    write_images(tmp_path / "held-out", ["0/a.png", "2/b.png", "2/c.png"])

    def run(text=CONFIG):
        (tmp_path / "study.toml").write_text(text, "utf-8-sig")
        return run_study(tmp_path / "study.toml", out=tmp_path / "out", root=tmp_path)

    return run


def test_the_stronger_iterative_attacks_are_timed_rows(study):
    names = ["logit", "cfm", "s4st"]
    methods = ", ".join(f'{{ method = "{name}", iterations = 2 }}' for name in names)
    paths = study(f"""
    methods = [{methods}]
    surrogates = "test_resnet=a.safetensors"
    targets = 1
    data = "held-out"
    victims = "test_resnet=b.safetensors"
    """)
    results = [result for path in paths for result in read_evaluations(path)]
    assert [(r.method, r.seconds_per_image > 0) for r in results] == [(x, True) for x in names]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.sources, self.text = [], []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_a_study_carries_on_skips_what_is_done_and_reports(study, tmp_path, monkeypatch):
    out, write, left = tmp_path / "out", transfer.write_evaluations, iter(range(9))

    def interrupted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(transfer, "write_evaluations", interrupted)
        with pytest.raises(KeyboardInterrupt):
            study()
    before, parts = stamps(out), study()
    assert before.items() < (after := stamps(out)).items()
    assert study() == parts
    assert stamps(out) == after

    results = [result for part in parts if part.is_file() for result in read_evaluations(part)]
    assert len(results) == 4 * 2 * 2 * 2  # with the first epoch; targets, budgets and defences
    assert {result.length for result in results} == {None, (1, "epochs"), (2, "epochs")}
    tables = report(out, out=tmp_path / "page.html", tables=tmp_path / "tables")
    assert len(list(tmp_path.glob("tables/*"))) == 3 * len(tables)
    assert tables[-1].strings()[1][2] == "2"  # runs, and not their snapshots
    page = Tags((tmp_path / "page.html").read_text())
    assert any(HOSTILE in text for text in page.text)
    assert len(page.sources) > 8
    assert all(source.startswith(("data:image/png;base64,", "#")) for source in page.sources)


def test_changed_inputs_are_scored_again(study, tmp_path):
    config = CONFIG.replace("[0, 1]", "1").replace('["8/255", 0.1]', "0.1")
    config = config.replace("snapshots = true", "")
    first = study(config)
    write_images(tmp_path / "held-out", ["2/c.png"], (50, 50))
    second = study(config)
    assert [part.parent.name for part in set(first) & set(second)] == ["runs"]
    write_images(tmp_path / HOSTILE, ["b.png"], (50, 50))
    assert len(set(second) & set(study(config))) == 2  # noise and mim


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("victims", "victim", "did you mean victims"),
        ('"pattern"]', '"pattern", "ttp"]', "images of the target class"),
        ('"pattern"]', '"pattern", "cbal"]', "method must"),
        ("[0, 1]", "[0, 3]", "outside 0 to 2"),
        ('["jpeg"]', '["nrp"]', "NRP needs its weights"),
        ("iterations = 1", "width = 1", "no setting 'width'"),
        ("0.1", "16", "/255"),
        ("[train]", "[train", "not TOML"),
    ],
)
def test_mistakes_show_before_any_work(study, tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        study(CONFIG.replace(old, new))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.toml")))
def test_shipped_studies_are_valid(name):
    config = read_config(name)
    if config.kind == "retrieval":
        assert timm.is_model(config.train.backbone)
        return
    assert all(entry.method in (*RECIPES, *transfer.UNTRAINED) for entry in config.methods)
    assert all("/" in name or timm.is_model(name) for name in config.surrogates + config.victims)


def test_a_method_takes_what_train_takes(study):
    entry = '{ method = "cbla", precision = "fp16", target_data="held-out", sigma=1, tile=16 }'
    config = CONFIG.replace(CONFIG.splitlines()[1], f"methods = [{entry}]")
    run, *_ = study(config.replace("[0, 1]", "2").replace("snapshots = true", "window = 'none'"))
    stored = read_settings(run)
    assert stored["recipe_title"] == "fast (window=None, sigma=1.0, tile=16), from photos"
    assert stored["dtype"] == "float16"


def test_a_retrieval_study(study, tmp_path):
    data = write_pair_samples(tmp_path / "pairs")
    config = f"""
        kind = "retrieval"
        data = "{data.relative_to(tmp_path)}"
        models = "cmhh"
        train = {{ backbone = "test_resnet=a.safetensors", steps = 2 }}
        [attacks.plain]
        methods = ["regenet", "pgd"]
        modalities = "text"
        steps = 2
        gcn = false
        decoys = 1
    """
    parts = study(config)
    assert read_settings(parts[1])["settings"]["decoys"] == 1
    before = stamps(tmp_path / "out")
    assert study(config) == parts
    assert stamps(tmp_path / "out") == before
    table, _ = report(*parts, out=tmp_path / "page.html")
    assert {row[0] for row in table.rows} == {"clean", "chance", "noise", "ReGeNet", "PGD"}


def test_a_report_replaces_only_a_report(tmp_path):
    (tmp_path / "mine.html").write_text("notes")
    with pytest.raises(InputError, match="not a report"):
        report(tmp_path, out=tmp_path / "mine.html")
    with pytest.raises(InputError, match="no run"):
        report(tmp_path, out=tmp_path / "new.html")
    store(tmp_path, made_up(["11", "10"]))
    options = {"out": tmp_path / "new.html", "tables": tmp_path / "tables"}
    assert report(tmp_path, **options) == report(tmp_path, **options)
    next(tmp_path.glob("tables/*.tex")).write_text("mine")
    with pytest.raises(InputError, match="other content"):
        report(tmp_path, **options)
