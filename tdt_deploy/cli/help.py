"""`--help` in sections, with what is needed every day first."""

from typing import Any

import click

EVERYDAY, FINER, RECORDINGS, CHECKPOINTS = SECTIONS = (
    "Options",
    "Finer control",
    "Reading recordings",
    "Reading checkpoints",
)


class _Option(click.Option):
    def __init__(self, *names: Any, section: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.section = section


def option_in(section: str, *names: str, **settings: Any) -> Any:
    """`click.option`, shown in a later section."""
    return click.option(*names, cls=_Option, section=section, **settings)


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in SECTIONS:
            flags = (p for p in self.get_params(ctx) if isinstance(p, click.Option))
            own = (p for p in flags if getattr(p, "section", EVERYDAY) == section)
            if rows := [row for parameter in own if (row := parameter.get_help_record(ctx))]:
                with formatter.section(section):
                    formatter.write_dl(rows)
