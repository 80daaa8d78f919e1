"""Runs the python blocks of each page, in order and in one namespace, and the example.

A page runs in a fresh folder that holds `photo.png`, `photo.jpg`, `photos/` (two images),
`model.safetensors` (size 64) and `data/{train,val,test/progan}/{0_real,1_fake}/` (two each).
"""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import s2fnet

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def furnish(folder):
    classes = [
        f"data/{s}/{c}" for s in ("train", "val", "test/progan") for c in ("0_real", "1_fake")
    ]
    names = [f"{parent}/{index}.png" for parent in ("photos", *classes) for index in range(2)]
    for name in ("photo.png", "photo.jpg", *names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(0, 256, (96, 128, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / name)
    s2fnet.save(s2fnet.S2FNet(size=64), folder / "model.safetensors")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # tracebacks show the page's lines
        exec(compile(padding + block[1], page, "exec"), namespace)


def test_the_example_gives_the_same_results_before_and_after(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["swap_in", "--size=32", "--repeats=1", "--device=cpu"])
    runpy.run_module("examples.swap_in", run_name="__main__")
    results = re.findall(r"first \w+: (\S+) before, (\S+) after", capsys.readouterr().out)
    assert len(results) == 2
    for before, after in results:
        assert float(after) == pytest.approx(float(before), abs=1e-4)
