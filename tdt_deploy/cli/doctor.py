import click

from tdt_deploy.errors import CheckFailed


@click.command("doctor")
@click.option("--self-test", is_flag=True, help="Check the answers of every installed runtime and precision.")
def command(self_test: bool) -> None:
    """Show what can run on this machine, and how to install the rest."""
    from tdt_deploy.cli.output import show_table
    from tdt_deploy.measure.environment import describe_environment
    from tdt_deploy.workflows.doctor import examine

    machine = describe_environment()
    click.echo(f"{machine.cpu}, {machine.cores} cores: {' '.join(machine.vector_extensions)}")
    click.echo(f"{machine.system}, Python {machine.versions['python']}\n")
    rows = [[found.name, found.purpose, "yes" if found.works else "no", found.status] for found in examine()]
    show_table(["", "for", "ready", "status"], rows, left=4)
    click.echo("Run the install commands in the tdt-deploy checkout.\n")
    if self_test:
        _self_test()


def _self_test() -> None:
    from tdt_deploy.cli.output import progress_bar, show_table
    from tdt_deploy.workflows.self_test import self_test

    with progress_bar() as progress:
        outcomes = self_test(progress)
    rows = [
        [
            o.case.runtime.name,
            o.case.precision,
            "live" if o.case.live else "window",
            o.result,
            o.detail,
        ]
        for o in outcomes
    ]
    show_table(["runtime", "precision", "shape", "result", ""], rows, "Self-test, against PyTorch", left=5)
    if failed := [f"{o.case.runtime.name} {o.case.precision}" for o in outcomes if o.result == "FAILED"]:
        raise CheckFailed(
            f"The self-test failed for: {', '.join(failed)}. Do not rely on those on this machine."
        )
