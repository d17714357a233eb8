import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

from advfast.retrieval import chance_map, pack_codes
from tests.data.mat_files import save_v5, save_v73
from tests.retrieval import oracle

PROBLEM = oracle.problem(0, 7, 60, 12, 4)
LAYOUTS = [
    ["q_img", "q_txt", "r_img", "r_txt", "q_l", "r_l"],
    ["Qi", "Qt", "Di", "Dt", "query_L", "retrieval_L"],
    ["BxTest", "ByTest", "BxTrain", "ByTrain", "L_te", "L_tr"],
]


def expected(problem, *convention):
    ranked = oracle.ranked_relevance(*problem)
    return pytest.approx(np.nanmean([oracle.average_precision(r, *convention) for r in ranked]))


@pytest.fixture
def run(cli):
    """The command's output, or its error line."""

    def run(*arguments):
        try:
            return cli(f"retrieval map {shlex.join(map(str, arguments))}")
        except SystemExit as stop:
            return stop.code

    return run


def save_npz(path, variables):
    np.savez(path, **variables)


def four_files(folder, arrays, suffix=".npy"):
    save = {
        ".npy": np.save,
        ".txt": np.savetxt,
        ".CSV": lambda path, array: np.savetxt(path, array, "%d", ","),
        ".mat": lambda path, array: save_v5(path, {"B": array}),
    }[suffix]
    paths = [folder / f"{number}{suffix}" for number in range(4)]
    for path, array in zip(paths, arrays, strict=True):
        save(path, array)
    return paths


@pytest.mark.parametrize("suffix", [".npy", ".txt", ".CSV", ".mat"])
@pytest.mark.parametrize("classes", [None, 4])
def test_four_files(run, tmp_path, suffix, classes):
    problem = oracle.problem(0, 7, 60, 12, classes)
    printed = json.loads(run(*four_files(tmp_path, problem, suffix), "--json"))
    distances, relevant = oracle.distances(*problem[:2]), oracle.relevance(*problem[2:])
    tied = np.mean(list(map(oracle.tie_averaged_precision, distances, relevant)))
    assert printed["results"]["query to database"] == {
        "queries": 7,
        "database": 60,
        "bits": 12,
        "map": expected(problem),
        "tie_averaged": pytest.approx(tied),
        "chance": chance_map(*problem[2:]),
    }


@pytest.mark.parametrize("names", [*LAYOUTS, [name.upper() for name in LAYOUTS[0]]])
@pytest.mark.parametrize("save", [save_v5, save_v73, save_npz])
@pytest.mark.parametrize("turn", [np.asarray, np.transpose])
def test_cross_modal_files(run, tmp_path, names, save, turn):
    images, all_texts, *labels = PROBLEM
    texts, all_images, *_ = oracle.problem(1, 7, 60, 12)
    arrays = (turn(x.astype(float)) for x in (images, texts, all_images, all_texts, *labels))
    path = tmp_path / ("codes.npz" if save is save_npz else "codes.mat")
    save(path, dict(zip(names, arrays, strict=True)))
    results = json.loads(run(path, "--json"))["results"]
    assert results["image to text"]["map"] == expected(PROBLEM)
    assert results["text to image"]["map"] == expected((texts, all_images, *labels))


def test_the_convention_is_printed_with_its_value(run, tmp_path):
    lines = run(*four_files(tmp_path, PROBLEM), "-k", 2, "--convention", "HashNet").splitlines()
    assert lines[0] == "query to database: 7 queries, 60 items, 12 bits"
    assert float(lines[1].split()[1]) == expected(PROBLEM, 2, "hashnet")
    assert "hashnet: top 2, divided by the hits in it; queries without a hit dropped" in lines[1]
    assert [line.split()[0] for line in lines[1:]] == ["MAP", "tie-averaged", "chance"]


@pytest.mark.parametrize(
    ("convert", "options"),
    [(pack_codes, ["--packed", "--bits", 12]), (lambda x: 0.5 + 0.3 * x, ["--threshold", 0.5])],
)
def test_errors_name_the_option_that_fixes_them(run, tmp_path, convert, options):
    paths = four_files(tmp_path, [*map(convert, PROBLEM[:2]), *PROBLEM[2:]], ".txt")
    assert options[0] in run(*paths)
    printed = json.loads(run(*paths, *options, "--json"))
    assert printed["results"]["query to database"]["map"] == expected(PROBLEM)


def test_bad_files_get_one_line(run, tmp_path):
    paths = four_files(tmp_path, PROBLEM)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "scalar.npy", 1.0)
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    (tmp_path / "cut.npy").write_bytes(paths[1].read_bytes()[:-9])
    (tmp_path / "text.npz").write_text("1 0")
    save_v5(tmp_path / "some.mat", {"Qi": 1, "Qt": 1, "Di": 1, "Dt": 1})
    for name, message in {
        "objects.npy": "Python objects",
        "objects.npz": "Python objects",
        "scalar.npy": "must have shape",
        "cut.npy": "damaged",
        "text.npz": "damaged",
        "codes.pt": "pickle",
        "absent.npy": "No such file",
        "some.mat": "should hold one array",
    }.items():
        error = run(tmp_path / name, *paths[1:])
        assert error.startswith("error: ")
        assert message in error
    assert "lacks the query labels" in run(tmp_path / "some.mat")
    assert "or four files" in run(*paths[:3])
    assert "7 database labels for 60 codes" in run(*paths[:2], paths[3], paths[2])


def test_scoring_files_does_not_import_torch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from advfast.cli import main; main()"
    command = [sys.executable, "-c", script, "retrieval", "map", *four_files(tmp_path, PROBLEM)]
    assert "chance" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_one_modality_in_one_file(run, tmp_path):
    stored = dict(zip(["B_te", "B_db", "testL", "databaseL"], PROBLEM, strict=True))
    save_v5(tmp_path / "codes.mat", stored | {"B_tr": PROBLEM[1][:9], "id": 3})
    results = json.loads(run(tmp_path / "codes.mat", "--json"))["results"]
    assert results["query to database"]["map"] == expected(PROBLEM)


def test_integer_hashes_and_lists_of_images(run, tmp_path):
    problem = oracle.problem(0, 7, 60, 64, 4)
    lines = [map(str, pack_codes(codes).view("<u8")[:, 0]) for codes in problem[:2]]
    lines += [
        [f"images/{n}.jpg {' '.join(str(int(x)) for x in row)}" for n, row in enumerate(labels)]
        for labels in problem[2:]
    ]
    paths = [tmp_path / f"{n}.txt" for n in range(4)]
    for path, rows in zip(paths, lines, strict=True):
        path.write_text("\n".join(rows))
    assert "--packed" in run(*paths)
    results = json.loads(run(*paths, "--packed", "--json"))["results"]
    assert results["query to database"]["map"] == expected(problem)
