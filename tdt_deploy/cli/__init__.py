"""The `tdt-deploy` command. Each subcommand is the function `command` in the module of its name.

Those modules import heavy code inside that function, so that `--help` stays quick.
"""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from tdt_deploy.cpus import available_cpus, cpu_quota
from tdt_deploy.errors import SMALLER_ENGINE, TdtError, explain
from tdt_deploy.extras import missing
from tdt_deploy.version import __version__

_SECTIONS = {
    "Everyday commands": ("demo", "export", "compress", "bench", "track", "compare"),
    "Looking closer": ("inspect", "score", "doctor"),
    "Deploying by steps": ("calibrate", "build", "tune", "postprocess"),
    "Training": ("train", "simulate"),
}
COMMANDS = tuple(name for names in _SECTIONS.values() for name in names)
_ALLOCATIONS_A_COLLECTION = 50_000
_MEMORY_ADVICE = {
    **dict.fromkeys(("export", "tune", "train"), "Try a smaller --batch or --window."),
    **dict.fromkeys(("build", "bench", "compare", "track"), SMALLER_ENGINE),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{n:<11}", c.get_short_help_str(120)) for n, c in commands.items() if c]
                )

    def main(self, *arguments: Any, **settings: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # a name need not fit the stream's encoding
                stream.reconfigure(errors="backslashreplace")
        if cpu_quota():  # PyTorch and NumPy size their pools by the cores, and read this as they load
            os.environ.setdefault("OMP_NUM_THREADS", str(available_cpus()))
        # At the default rate, collections add about a quarter to the time that PyTorch takes to load.
        gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
        return super().main(*arguments, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _interruptible():
                return super().invoke(ctx)
        except ModuleNotFoundError as error:  # an install with --no-deps
            _fail(missing(str(error.name).partition(".")[0], f"tdt-deploy {ctx.invoked_subcommand}"))
        except Exception as error:
            if ours := explain(error, _MEMORY_ADVICE.get(str(ctx.invoked_subcommand), "Free some memory.")):
                _fail(ours)
            raise
        except KeyboardInterrupt as stop:  # click would exit with 1, which means that a check failed
            click.echo("Interrupted.", err=True)
            sys.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which CI and Docker send. It cleans up as Ctrl-C does."""


@contextmanager
def _interruptible() -> Iterator[None]:
    def terminate(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # `timeout` sends two, and the clean-up must finish
        raise _Terminated

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _fail(error: TdtError) -> NoReturn:
    click.echo(f"Error: {error}", err=True)
    sys.exit(error.exit_code)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(__version__, prog_name="tdt-deploy")
def main() -> None:
    """Export, quantise, benchmark and run the TDTracker eye tracker.

    Exit codes: 0 done, 1 a check failed, 2 bad input, 3 not possible on this machine, 4 too noisy to decide.
    """
