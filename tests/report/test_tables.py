import csv
import io

from markdown_it import MarkdownIt

from advfast.report.plots import transfer_plots
from advfast.report.tables import Number, Table
from advfast.report.transfer import evaluation_text, transfer_tables
from advfast.transfer import summarise
from tests.evaluations import made_up

NAMES = ['=1+1,"x"', "a|b_c_ *d* <b>e</b> [f](g) `h` &amp; \\", "@x\ny"]
TABLE = Table("T", ["name", "+rate"], [[name, Number(-1.25, ".1f", 0.5, True)] for name in NAMES])


def test_csv_keeps_names_as_text_and_numbers_as_numbers():
    header, *rows = csv.reader(io.StringIO(TABLE.csv()))
    assert header == ["name", "'+rate", "'+rate spread", "'+rate white_box"]
    assert [row[0] for row in rows] == [f"'{NAMES[0]}", NAMES[1], f"'{NAMES[2]}"]
    assert rows[0][1:] == ["-1.25", "0.5", "True"]


def test_markdown_renders_names_as_they_are():
    tokens = MarkdownIt("commonmark").enable("table").parse(TABLE.markdown())
    cells = [token.children for token in tokens if token.type == "inline"][3:]
    assert all(child.type == "text" for children in cells for child in children)
    texts = ["".join(child.content for child in children) for children in cells]
    assert texts[::2] == [*NAMES[:2], "@x y"]
    assert texts[1] == "-1.2 ± 0.5*"


def test_latex_holds_no_command_of_a_name():
    latex = Table("50%", ["a"], [[r"[\input{x}_&^~$#"]]).latex()
    assert r"{[}\textbackslash{}input\{x\}\_\&\textasciicircum{}\textasciitilde{}\$\# \\" in latex
    assert r"\caption{50\%" in latex


def test_transfer_tables():
    results = [
        made_up(["1111", "1110", "1000"]),
        made_up(["1111", "1000", "0000"], defence="jpeg"),
        made_up(["1111", "1000", "0000"], method="mim", quality={"ssim": 0.5, "lpips": 1, "l2": 2}),
        made_up(["1111", "1100", "0000"], method="mim", defence="jpeg", adapted=True),
    ]
    heat, defences, paired, quality, clean = transfer_tables(summarise(results))
    assert heat.strings()[1][4:] == ["100.0*", "75.0", "25.0", "50.0", "10.0"]
    assert [row[4:] for row in defences.strings()] == [
        ["adapted", "none", "jpeg", "ms/image"], ["no", "50.0", "12.5", "10.0"],
        ["yes", "12.5", "25.0", "10.0"],
    ]  # fmt: skip
    assert paired.strings()[1][3] == "37.5"
    assert quality.strings()[2][4:] == ["0.5000", "1.0000", "2.00"]
    assert clean.strings()[1] == ["v0", "50.0", "50.0"]
    assert "did not adapt" in evaluation_text(results[1:2])
    assert "time to make an image: 10.0 ms" in evaluation_text(results[:1])


def test_untargeted_tables_show_accuracy():
    result = made_up(["1110", "1110"], target=None)
    assert next(transfer_tables(summarise([result]))).strings()[1][-2] == "25.0"
    assert "black-box mean: 25.0%" in evaluation_text([result])


def test_curves():
    results = [
        made_up(["11", hits], eps=levels / 255, length=(epochs, "epochs"), method="_$x^$")
        for hits, levels, epochs in [("00", 8, 1), ("10", 16, 1), ("11", 16, 2)]
    ]
    budget, length = transfer_plots(summarise(results))
    assert list(budget.lines.values()) == [[(8, 0), (16, 50)]]
    assert list(length.lines.values()) == [[(1, 50), (2, 100)]]
    assert budget.png().startswith(b"\x89PNG")
