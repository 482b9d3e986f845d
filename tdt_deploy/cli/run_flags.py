"""The flags that say how to run engines side by side: the fields of `RunOptions`."""

from collections.abc import Callable
from typing import Any

import click

from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.help import FINER, option_in

_FLAGS = (
    option_in(
        FINER,
        "--window",
        type=int,
        metavar="N",
        help="Frames a window, for checkpoints.  [default: the other engines', or 100]",
    ),
    option_in(
        FINER,
        "--batch",
        type=int,
        metavar="N",
        help="Windows a call, for checkpoints.  [default: the other engines', or 1]",
    ),
    option_in(
        FINER, "--device", type=click.Choice(["cpu", "cuda"]), help="Where checkpoints run.  [default: cpu]"
    ),
    option_in(
        FINER,
        "--threads",
        type=int,
        metavar="N",
        help="CPU threads.  [default: every usable core, or 1 if live]",
    ),
    checkpoint_flags,
)


def run_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    for add in reversed(_FLAGS):
        command = add(command)
    return command
