"""The `zoo` command."""

import sys

import typer

from zoo.cli.bench import bench
from zoo.cli.doctor import doctor
from zoo.cli.generate import generate
from zoo.errors import ZooError

app = typer.Typer(help="Run Hugging Face models fast.", no_args_is_help=True, add_completion=False)
for command in (generate, bench, doctor):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="zoo")
    except ZooError as error:
        sys.exit(f"zoo: {error}")
