import json
from pathlib import Path

import pytest

from tests.toys import write_patterns


def test_from_a_folder_to_the_page(cli):
    write_patterns(Path("<b>data"))
    Path("<b>data/0/broken.png").write_text("no picture")
    Path("net.py").write_text("from tests.toys import Matcher as make")
    line = "audit net.py:make@size=12 --data '<b>data' --eps 1/255,8/255 --out run"
    with pytest.raises(SystemExit, match=r"error: .*broken\.png"):
        cli(line)
    line += " --skip-unreadable"
    with pytest.warns(UserWarning, match="broken"):
        text = cli(line)
    rows = [row.split() for row in text.splitlines()[-4:-1]]
    assert [row[:3] for row in rows] == [
        ["clean", "100.00", "30"], ["1/255", "100.00", "30"], ["8/255", "0.00", "0"],
    ]  # fmt: skip
    printed = json.loads(cli(f"{line} --json"))
    assert (printed["clean_accuracy"]["value"], printed["robust_accuracy"]["hits"]) == (1, 0)
    assert [point["broken_in_8_bits"] for point in printed["curve"]] == [0, 30]

    assert cli("report run").count("Robust accuracy of") == 1
    page = Path("report.html").read_text()
    parts = [
        "Robust accuracy, L∞ 8/255",
        "by budget",
        "Which attack",
        "Worst",
        "Contents",
        "Python",
    ]
    assert sorted(parts, key=page.index) == parts
    assert "<b>data" not in page
