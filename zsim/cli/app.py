"""The `zsim` program: its list of commands, and the exit status of each failure."""

import logging
import os
import sys
from typing import Annotated

import typer

from zsim.cli.collector import collecting_rarely
from zsim.cli.commands import (
    calibrate,
    checkpoint,
    compare,
    diagnose,
    init,
    partition,
    plan,
    plot,
    presets,
    run,
    schema,
    verify,
)
from zsim.cli.streams import (
    BAD_INPUT,
    CHECK_FAILED,
    INTERRUPTED,
    PIPE_CLOSED,
    OutputLost,
    guarded_streams,
    tell,
    warn,
)
from zsim.io.errors import DeadlockError, ScenarioError
from zsim.io.files import forget_reads
from zsim.io.progress import showing

_LIBRARY_SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "PYDANTIC_DISABLE_PLUGINS": "__all__"}
"""NumPy would start a spinning thread on each core, and pydantic would read every package."""
COMMANDS = (
    *(init, run, plan, compare, diagnose, checkpoint),
    *(partition, verify, plot, calibrate, presets, schema),
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for _command in COMMANDS:
    app.command()(_command)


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


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    logging.getLogger("zsim").handlers = [_WarningHandler()]
    for name, value in _LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    forget_reads()
    with collecting_rarely(), guarded_streams(), showing():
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
