"""The flags that say how and where a network runs."""

from collections.abc import Callable
from typing import Any, get_args

import click

from tdt_deploy.cli.checkpoint_flags import checkpoint_flags
from tdt_deploy.cli.help import FINER, option_in
from tdt_deploy.runtimes import Device
from tdt_deploy.spec import DEFAULT_WINDOW, MAX_THREADS

_DEVICE = click.Choice(get_args(Device))
threads_flag = option_in(
    FINER,
    "--threads",
    type=click.IntRange(1, MAX_THREADS),
    metavar="N",
    help="CPU threads.  [default: one a core, or 1 for a live engine]",
)
training_device_flag = option_in(
    FINER, "--device", type=_DEVICE, help="Where to train.  [default: cuda if there is one]"
)
_FLAGS = (
    option_in(
        FINER,
        "--window",
        type=int,
        metavar="N",
        help=f"Frames a window, for checkpoints.  [default: the other engines', or {DEFAULT_WINDOW}]",
    ),
    option_in(
        FINER,
        "--batch",
        type=int,
        metavar="N",
        help="Windows a call, for checkpoints.  [default: the other engines', or 1]",
    ),
    option_in(FINER, "--device", type=_DEVICE, help="Where checkpoints run.  [default: cpu]"),
    threads_flag,
    checkpoint_flags,
)


def run_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """The fields of `RunOptions`, for engines that run side by side."""
    for add in reversed(_FLAGS):
        command = add(command)
    return command
