"""Runs the examples of each page as its reader would: in order, in a folder with only pictures.

Python blocks share one namespace. Bash reads the shell blocks, and hands each call of our command
back, to run in this process without the imports' cost, and with `BRIEFLY` added. Blocks that
install or build are left to `.ci/install-check`, and must say that they need the clone.
"""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import s2fnet
from s2fnet.cli import app
from s2fnet.models.config import ModelFlags
from tests.s2fnet.pictures import photograph

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS_CLONE = re.compile(
    r"^(make|(uv )?pip install|python3? -m (bench|detector|examples)"
    r"|(from|import) (bench|detector|examples|tests))\b",
    re.MULTILINE,
)
BRIEFLY = {
    "train": "--epochs 1 --image-size 32 --num-workers 0",
    "eval": "--draws 2 --num-workers 0",
    "calibrate": "--draws 2 --max-error 0.45 --num-workers 0",
    "explain": "--draws 1",
}
HANDING_BACK = """
set -euo pipefail
hand_back() { echo "${@@Q}"; }
s2fnet() { hand_back s2fnet "$@"; }
torchrun() { [[ $1 == --nproc-per-node && $3 == -m ]] && hand_back "${@:4}"; }
"""


def pages_with(pattern):
    chosen = [page for page in PAGES if re.search(pattern, page.read_text("utf-8"))]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Those of docs/method.md. `calibrate` needs classes that the detector can tell apart."""
    folder, model = tmp_path_factory.mktemp("pictures"), s2fnet.load()
    model.config = ModelFlags(draws=2).applied_to(model.config)
    photos = [photograph(name) for name in ("china", "flower")]
    crops = [photo.crop((x, 0, x + 280, 280)) for photo in photos for x in range(0, 200, 20)]
    ranked = [crops[index] for index in model.predict(crops).argsort()]
    files = {"photo.png": crops[0], "photo.jpg": crops[1], "photos/a.jpg": crops[2]}
    for name, members in (("real", ranked[:8]), ("fake", ranked[-8:])):
        for split, count in (("train", 2), ("val", 2), ("test", 2), ("held-out", 8)):
            files |= {f"data/{split}/{name}/{split}{i}.bmp": members[i] for i in range(count)}
    for name, picture in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name, quality=95)
    return folder


def run_shell(script, functions):
    """Returns the shell functions that the page has defined so far."""
    whole = f"{HANDING_BACK}\n{functions}\n{script}\necho ---\ndeclare -f"
    calls, functions = subprocess.check_output(["bash", "-c", whole], text=True).split("---\n")
    for program, command, *words in map(shlex.split, calls.splitlines()):
        assert program == "s2fnet"
        result = CliRunner().invoke(app, [command, *words, *BRIEFLY.get(command, "").split()])
        assert result.exit_code == 0, (command, words, result.output, result.exception)
    return functions


@pages_with(BLOCK)
def test_the_examples_on_a_page_run(page, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(pictures, tmp_path / "reader"))
    text, namespace, functions = page.read_text("utf-8"), {"__name__": "__main__"}, ""
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if NEEDS_CLONE.search(code):
            introduction = text[: block.start()].rstrip().rpartition("\n\n")[2]
            assert "clone" in introduction, f"say that this needs the clone:\n{code}"
        elif language == "sh":
            functions = run_shell(code, functions)
        else:
            padding = "\n" * text.count("\n", 0, block.start(2))  # tracebacks show the page's lines
            exec(compile(padding + code, page, "exec"), namespace)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        prose = BLOCK.sub("", page.read_text("utf-8"))
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            linked = page.parent / name if name else page
            if not linked.exists() or (anchor and anchor not in anchors_of(linked)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_the_figure_can_be_drawn_again():
    script = runpy.run_path(str(ROOT / "docs/draw_method.py"))
    assert sum(len(axes.images) for axes in script["draw"](script["landscape"]()).axes) == 9


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_the_install_stops_on_another_system(system, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: system)
    with pytest.raises(SystemExit, match=f"only on Linux.*{system}.*WSL2"):
        runpy.run_path(str(ROOT / "setup.py"))


def test_the_example_gives_the_same_results_before_and_after(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["swap_in", "--size=32", "--repeats=1", "--device=cpu"])
    runpy.run_module("examples.swap_in", run_name="__main__")
    results = re.findall(r"first \w+: (\S+) before, (\S+) after", capsys.readouterr().out)
    assert len(results) == 2
    for before, after in results:
        assert float(after) == pytest.approx(float(before), abs=1e-4)
