"""The manual's snippets run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from advfast.cli import app
from advfast.study.config import read_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These take minutes even on toys, and have tests of their own. Only their options are checked.
LONG = ("bench", "demo", "doctor", "study")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)


def check_options(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("advfast", words)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_snippets(page, cli, provide, names):
    for language, code in blocks(page):
        if language == "python":
            provide(code)
            exec(compile(code, page.name, "exec"), names(code))
        elif language == "toml":
            Path("study.toml").write_text(code)
            read_config("study.toml")
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True) or [""]
                if program == "torchrun" and "…" not in words:
                    check_options(words[words.index("advfast") + 1 :])
                elif program == "advfast" and (words[0] in LONG or page.stem == "benchmarks"):
                    check_options(words)
                elif program == "advfast" and "runs/study" not in words:
                    provide(line)
                    assert cli(shlex.join(words))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(
        r"(?<!!)\[[^]]+\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
