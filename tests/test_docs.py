"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import shlex
import subprocess
import sys
from importlib import import_module
from itertools import takewhile
from pathlib import Path

import pytest
from manual_inputs import provide

import thinstream as ts
from thinstream.cli.app import run

ROOT, PACKAGE = Path(__file__).parents[1], Path(ts.__file__).parent
PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
WITH_DOCTESTS = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if re.search(r"^ *>>> ", path.read_text(encoding="utf-8"), re.MULTILINE)
]
COMMAND = re.compile(r"^(?:\$ )?(mpiexec -n \d+ )?thinstream (.*)", re.MULTILINE)
# With these a command waits for ever, or for a cluster. They have tests of their own.
ENDLESS = re.compile(r" --follow| --scheduler \S+")


def run_command(launcher, line):
    command, *words = shlex.split(ENDLESS.sub("", line), comments=True)
    inputs = list(takewhile(lambda word: not word.startswith("-"), words))
    for name in inputs:
        provide(name)
    found = [str(path) for name in inputs for path in sorted(Path().glob(name))]
    assert len(found) >= len(inputs), line
    arguments = [command, *found, *words[len(inputs) :]]
    if launcher:
        mpiexec, *ranks = launcher.split()
        program = [Path(sys.executable).with_name(mpiexec), *ranks, sys.executable, "-m"]
        subprocess.run([*program, "thinstream", *arguments], check=True, timeout=120)
    else:
        assert run(arguments) == 0, line


@pytest.mark.parametrize(
    "page", [page for page, text in PAGES.items() if "```python" in text or COMMAND.search(text)]
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, block in re.findall(r"```(\w*)\n(.*?)```", PAGES[page], re.DOTALL):
        if language == "python":
            exec(compile(block, page, "exec"), names)
        elif language != "text":
            for launcher, line in COMMAND.findall(block.replace("\\\n", "")):
                run_command(launcher, line)


@pytest.mark.parametrize("module", WITH_DOCTESTS)
def test_the_examples_in_docstrings_print_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(import_module(module))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
