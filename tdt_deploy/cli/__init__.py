"""The `tdt-deploy` command. Each subcommand is the function `command` in the module of its name.

Those modules import heavy code inside that function, so that `--help` stays quick.
"""

import importlib
import sys
from typing import Any, NoReturn

import click

from tdt_deploy.errors import BadInput, TdtError, Unavailable
from tdt_deploy.extras import missing
from tdt_deploy.version import __version__

COMMANDS = (
    "demo",
    "export",
    "calibrate",
    "build",
    "tune",
    "bench",
    "compare",
    "track",
    "score",
    "train",
    "simulate",
    "inspect",
    "doctor",
)
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TdtError as error:
            _fail(error)
        except ModuleNotFoundError as error:  # an install with --no-deps
            _fail(missing(str(error.name).partition(".")[0], f"tdt-deploy {ctx.invoked_subcommand}"))
        except MemoryError:
            _fail(Unavailable("This machine ran out of memory. Try a smaller --batch or --window."))
        except PermissionError as error:
            _fail(BadInput(f"Cannot open {error.filename}: permission denied."))
        except KeyboardInterrupt:  # click would exit with 1, which means that a check failed
            click.echo("Interrupted.", err=True)
            sys.exit(_INTERRUPTED)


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
