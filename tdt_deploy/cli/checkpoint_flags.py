"""The flags that say how to read a checkpoint."""

from collections.abc import Callable
from typing import Any, get_args

import click

from tdt_deploy.cli.help import CHECKPOINTS, option_in
from tdt_deploy.spec import Block


def checkpoint_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    command = option_in(
        CHECKPOINTS,
        "--weights",
        metavar="NAME",
        help="Which set to take from a file with several, such as raw and EMA.",
    )(command)
    command = option_in(
        CHECKPOINTS,
        "--ignore-unknown",
        is_flag=True,
        help="Skip tensors that TDTracker does not have, rather than refuse.",
    )(command)
    return option_in(
        CHECKPOINTS,
        "--without",
        type=click.Choice(get_args(Block)),
        multiple=True,
        help="Leave out a block, such as one that a checkpoint stores and its forward pass did not use.",
    )(command)
