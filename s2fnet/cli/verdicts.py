"""Verdicts, and tables of them, on the terminal."""

__lazy_modules__ = ["s2fnet.scoring.metrics"]

from collections.abc import Iterable

import typer

from s2fnet.cli.terminal import lines_of_table, out, say
from s2fnet.runtime.text import number_cell, printable
from s2fnet.scoring.metrics import Metrics

_COLOURS = {"real": "blue", "fake": "red", "unsure": "yellow"}


def show_verdict(
    image: str, probability: float, prediction: str, reason: str | None, may_be_unsure: bool
) -> None:
    word = prediction.ljust(max(map(len, _COLOURS)) if may_be_unsure else 0)
    answer = typer.style(word, _COLOURS[prediction], bold=True)  # plain in a pipe
    why = f"  ({reason})" if reason else ""
    typer.echo(f"{number_cell(probability)}  {answer}  {printable(image)}{why}")


def say_how_to_read() -> None:
    say("The number is the probability that the image is generated, from 0 to 1.", "dim")
    say("A verdict can be wrong, and is no proof about anyone's work.", "dim")


def cells_of(*shares: float | None) -> list[str]:
    return [number_cell(share, 4) or "-" for share in shares]


def show_decided(heading: str, named: Iterable[tuple[str, Metrics]]) -> None:
    rows = [[heading, "decided", "wrong/decided", "real as fake", "fake as real"]]
    rows += ([printable(n), *cells_of(m.decided, m.wrong, m.r_wrong, m.f_wrong)] for n, m in named)
    for line in lines_of_table(rows):
        say(line, console=out)
