"""The flags that go with DATA, wherever it is taken."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdt_deploy.cli.help import RECORDINGS, option_in
from tdt_deploy.errors import flag

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})", text)):
        raise click.BadParameter(f"{text!r} is not a size like 640x480.")
    return tuple(map(int, match.groups()))


def _crop(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})[xX×](\d{1,9})\+(\d{1,9})\+(\d{1,9})", text)):
        raise click.BadParameter(f"{text!r} is not a size and a top left corner, like 960x720+160+0.")
    width, height, left, top = map(int, match.groups())
    return left, top, width, height


_OPTIONS: dict[str, dict[str, Any]] = {
    "split": {
        "type": click.Path(path_type=Path),
        "metavar": "LIST",
        "help": "A file of recording names: only these, in this order.",
    },
    "skip_missing": {"is_flag": True, "help": "Skip and count the split's recordings that are not there."},
    "sensor": {
        "callback": _size,
        "metavar": "WxH",
        "help": "The sensor's size, if the files do not state it.",
    },
    "crop": {"callback": _crop, "metavar": "WxH+X+Y", "help": "Use this 4:3 part of the sensor."},
    "stretch": {"is_flag": True, "help": "Stretch a sensor that is not 4:3 over the grid."},
    "time_unit": {
        "type": click.Choice(["s", "ms", "us", "ns"]),
        "help": "The unit of the timestamps. Integers are taken as us.",
    },
    "columns": {
        "callback": lambda context, parameter, text: text and text.lower().replace(",", ""),
        "metavar": "ORDER",
        "help": "The order of columns that have no names, such as xytp.",
    },
    "label_units": {
        "type": click.Choice(["sensor", "grid"]),
        "help": "Whether labels are in the sensor's pixels or on the 80×60 grid.",
    },
}


def data_options(parameter: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add the flags to a command, which then gets `parameter` as a `Data`, or as None if it was not given."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_data(*arguments: Any, **values: Any) -> Any:
            flags = {name: values.pop(name) for name in _OPTIONS}
            if values[parameter] is not None:
                from tdt_deploy.cli.output import show_notes
                from tdt_deploy.dataset import Data

                values[parameter] = Data(values[parameter], **flags)
                show_notes(values[parameter].notes())
            elif given := [name for name, value in flags.items() if value]:
                raise click.UsageError(
                    f"{flag(given[0])} describes recordings, so it needs {flag(parameter)}."
                )
            return command(*arguments, **values)

        for name, settings in reversed(_OPTIONS.items()):
            option_in(RECORDINGS, flag(name), **settings)(with_data)
        return with_data

    return decorate


def validation_data(data: "Data", val: str | Path | None, val_split: Path | None) -> "Data | None":
    """What --val and --val-split name, read with the same flags as `data`."""
    from tdt_deploy.cli.output import show_notes

    if not (val or val_split):
        return None
    validation = replace(data, path=val or data.path, split=val_split)
    show_notes(validation.notes())
    return validation
