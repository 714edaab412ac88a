"""The `zoo` command. A class in `options` declares each subcommand, and the module of its name runs it."""

import functools
import importlib
import sys
from typing import Annotated, Any

import typer

import zoo
from zoo.cli import options
from zoo.errors import ZooError

app = typer.Typer(
    help="Run and fine-tune Hugging Face models fast.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's tables cut long flags short at 80 columns
    pretty_exceptions_enable=False,
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"zoo {zoo.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _add_command(declaration: type) -> None:
    name = declaration.__name__.lower()

    @app.command(name)
    @functools.wraps(declaration, updated=())  # typer then takes the fields for arguments
    def command(**values: Any) -> None:
        given = declaration(**values)
        importlib.import_module(f"zoo.cli.{name}").run(given)  # only now, as torch and transformers take seconds


for declaration in (options.Generate, options.Train, options.Plan, options.Convert, options.Bench, options.Doctor):
    _add_command(declaration)


def main() -> None:
    try:
        app(prog_name="zoo")
    except ZooError as error:
        sys.exit(f"zoo: {error}")
