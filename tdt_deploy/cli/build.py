from pathlib import Path

import click


@click.command()
@click.argument("graph", metavar="MODEL.onnx", type=Path)
@click.option(
    "-o", "--output", metavar="OUT.engine", type=click.Path(), required=True, help="The plan to write."
)
@click.option("--gpu-arch", metavar="sm89", help="The GPU to build for.  [default: this machine's]")
def command(graph: Path, output: str, gpu_arch: str | None) -> None:
    """Build a TensorRT engine from an exported graph.

    MODEL.onnx comes from `export --runtime tensorrt`, which also sets its precision and shapes.
    """
    from tdt_deploy.cli.output import progress_bar, show_notes, show_table
    from tdt_deploy.manifest import sidecar_path
    from tdt_deploy.workflows.build import build

    with progress_bar() as progress:
        progress("Building", 0, None)
        plan = build(graph, output, gpu_arch).plan
    assert plan is not None
    show_table(("convolution", "precision"), plan.conv_precisions.items(), left=2)
    sidecar = sidecar_path(Path(output))
    click.echo(f"Wrote {output} and {sidecar.name}: {plan.module} {plan.version}, {plan.gpu_arch}.")
    if plan.probe_drift_px is None:
        show_notes([f"This machine has no {plan.gpu_arch} GPU, so the engine has not been run."])
    else:
        click.echo(f"On probe frames it is {plan.probe_drift_px:.3f} px from its graph.")
