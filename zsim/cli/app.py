"""The `zsim` command. Commands import their work when called, so that `--help` is instant."""

import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from zsim.cli import commands
from zsim.cli.common import BAD_INPUT, CHECK_FAILED, INTERRUPTED, tell
from zsim.errors import DeadlockError, ScenarioError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for _module in pkgutil.iter_modules(commands.__path__):
    app.command()(getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"zsim {version('zsim')}")
        raise typer.Exit


@app.callback()
def zsim(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Simulate sharded training: who owns what, when bytes move, which rank runs out of memory."""


def main() -> None:
    try:
        try:
            app(prog_name="zsim")
        finally:
            sys.stdout.flush()
    except ScenarioError as error:
        tell(f"error: {error}")
        sys.exit(CHECK_FAILED if isinstance(error, DeadlockError) else BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # Python flushes again at exit.
        sys.exit(141)
