"""The `zsim` command. Commands import their work when called, so that `--help` is instant."""

import gc
import logging
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from zsim.cli import commands
from zsim.cli.common import BAD_INPUT, CHECK_FAILED, INTERRUPTED, PIPE_CLOSED, tell, warn
from zsim.cli.streams import OutputLost, guarded_streams
from zsim.io.errors import DeadlockError, ScenarioError
from zsim.io.files import forget_reads
from zsim.io.progress import showing

COLLECT_EVERY = 50_000
"""Allocations. A program is millions of lasting objects, which Python's default rescans often."""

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


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])


def main() -> None:
    logging.getLogger("zsim").handlers = [_Warnings()]
    gc.set_threshold(COLLECT_EVERY)
    forget_reads()
    with guarded_streams(), showing():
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
        except OutputLost as lost:
            if not lost.reader_left:
                tell(f"error: {lost}")
            sys.exit(PIPE_CLOSED if lost.reader_left else BAD_INPUT)
