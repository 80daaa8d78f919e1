"""The `s2fnet` command. Its modules import their jobs lazily, so `--help` needs no torch."""

import io
import sys
import warnings

import typer

from s2fnet.cli import check, evaluate, plot, predict, train
from s2fnet.memory import keep_freed_memory

app = typer.Typer(
    help="Tell AI-generated images from real ones.\n\nStart with: s2fnet predict photo.jpg",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # laying it out with Rich would double the time of --help
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(predict.predict)
app.command()(predict.explain)
app.command("eval")(evaluate.evaluate)
app.command()(evaluate.calibrate)
app.command()(train.train)
app.add_typer(plot.app, name="plot")
app.command()(check.check)
app.command()(check.demo)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale lacks
    warnings.filterwarnings("ignore", module="PIL")  # they name no file; our messages do
    keep_freed_memory()
    app(prog_name="s2fnet")
