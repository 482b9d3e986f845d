import click

_NEXT = """
With your own checkpoint and 3ET+:

  tdt-deploy export best.pth -o tracker.onnx --precision int8 --calib event_data --split train_files.txt
  tdt-deploy export best.pth -o tracker.engine --precision fp16 --gpu-arch sm89
  tdt-deploy bench --engine best.pth --engine tracker.onnx --data event_data --split val_files.txt
  tdt-deploy compress best.pth --data event_data --split train_files.txt -o live.safetensors --live"""


@click.command("demo")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False),
    default="tdt-demo",
    show_default=True,
    metavar="DIR",
    help="Where its files go.",
)
def command(output: str) -> None:
    """See it all work on simulated eyes, with nothing to download."""
    from tdt_deploy.cli.bench import show_results
    from tdt_deploy.cli.output import progress_bar, show_notes, show_table
    from tdt_deploy.workflows.demo import demo

    with progress_bar() as progress:
        done = demo(output, progress)
    show_results(done.results)
    show_notes(done.notes)
    click.echo()
    show_table(["", ""], [(str(path), what) for path, what in done.files], "Wrote", left=2)
    click.echo(_NEXT.lstrip("\n"))
