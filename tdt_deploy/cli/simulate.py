from pathlib import Path

import click

from tdt_deploy import defaults


@click.command("simulate")
@click.option("-o", "--output", required=True, type=Path, metavar="FOLDER", help="A new or empty folder.")
@click.option(
    "--recordings",
    default=defaults.SIMULATED_RECORDINGS,
    show_default=True,
    help="How many, each of a different eye.",
)
@click.option("--seconds", default=defaults.SIMULATED_S, show_default=True, help="The length of each.")
@click.option("--seed", default=0, show_default=True, help="Another seed gives other eyes.")
@click.option("--from-below", is_flag=True, help="A low camera, to which the pupil lies by the upper lid.")
def command(output: Path, recordings: int, seconds: float, seed: int, from_below: bool) -> None:
    """Write labelled recordings of simulated eyes, in the layout of 3ET+."""
    from tdt_deploy.cli.output import progress_bar
    from tdt_deploy.simulator.recordings import simulate

    with progress_bar() as progress:
        simulate(output, recordings, seconds, seed, progress, from_below)
    click.echo(f"Wrote {recordings} × {seconds:g} s of simulated eyes to {output}")
