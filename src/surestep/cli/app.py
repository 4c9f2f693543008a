"""The `surestep` command."""

import io
import sys

import typer

from surestep.cli.bench import bench
from surestep.cli.compare import compare
from surestep.cli.doctor import doctor
from surestep.cli.generate import generate
from surestep.cli.messages import print_error
from surestep.cli.serve import serve
from surestep.cli.train_vae import PASS_THROUGH, train_vae
from surestep.cli.tune import tune
from surestep.errors import SurestepError

app = typer.Typer(
    help="Fast image and video diffusion models that are never silently wrong.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, serve, compare, tune, bench, doctor):
    app.command()(command)
app.command(context_settings=PASS_THROUGH)(train_vae)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file's name need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="surestep")
    except SurestepError as error:
        print_error(error)
        sys.exit(1)
