"""The steps of action.yml: install, export the base and the head, compare them, and report.

It starts before anything is installed, so it imports only the standard library.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[1]
LEVELS = {"pass": "notice", "inconclusive": "warning", "regression": "error", "not comparable": "error"}
READ_RECIPE = """
import sys
from tdt_deploy.runtimes import DEFAULT_RUNTIME, RUNTIMES
from tdt_deploy.workflows.export_options import read_options
options = read_options(sys.argv[1], {})
print(RUNTIMES.get(options.runtime, DEFAULT_RUNTIME["graph"]).suffix, bool(options.calib))
"""


@dataclass(frozen=True)
class Inputs:
    checkpoint: str = ""
    engine: str = ""
    recipe: str = ""
    data: str = ""
    split: str = ""
    calib: str = ""
    threshold: str = ""
    base: str = ""
    flags: str = ""
    export_flags: str = ""
    extras: str = ""
    requirements: str = ""


class Stop(Exception):
    """The gate could not run."""


def annotate(level: str, title: str, text: str) -> None:
    text = text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    print(f"::{level} title=tdt-deploy {title}::{text}", flush=True)


def run(*command: str | Path, cwd: Path | None = None, allowed: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode not in allowed:
        raise Stop(f"{' '.join(map(str, command))} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def append(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text + "\n")


def check_out(commit: str, folder: Path) -> None:
    """A default checkout is shallow, and lacks the base."""
    if not run("git", "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}", allowed=(0, 1)):
        run("git", "fetch", "--depth=1", "origin", "--", commit)
        commit = "FETCH_HEAD"
    shutil.rmtree(folder, ignore_errors=True)
    run("git", "worktree", "add", "--force", "--detach", "--", folder, commit)


def install(home: Path, tree: Path, inputs: Inputs) -> Path:
    """The system's packages stay in view, since a Jetson's TensorRT is among them."""
    run(sys.executable, "-m", "venv", "--system-site-packages", home)
    python = home / "bin" / "python"
    pip = (python, "-m", "pip", "install", "--quiet")
    if index := os.environ.get("TDT_TORCH_INDEX"):
        run(*pip, "torch", "--index-url", index)
    pins = (
        ("-r", inputs.requirements) if inputs.requirements and (tree / inputs.requirements).exists() else ()
    )
    run(*pip, f"{PROJECT}[{inputs.extras}]" if inputs.extras else PROJECT, *pins, cwd=tree)
    return python


def export(python: Path, tree: Path, inputs: Inputs, output: Path) -> Path:
    """Each side by its own copy of the checkpoint and of a recipe file."""
    tool, cwd = python.with_name("tdt-deploy"), tree if (tree / inputs.recipe).exists() else Path.cwd()
    suffix, calibrates = run(python, "-c", READ_RECIPE, inputs.recipe, cwd=cwd).split()
    # Whether it has drifted too far is for the comparison to say.
    flags = [
        "--recipe",
        inputs.recipe,
        "--max-drift",
        "100",
        "-o",
        output := output.with_suffix(suffix),
    ]
    if inputs.calib:
        flags += ["--calib", Path(inputs.calib).resolve()]
    elif calibrates == "False":
        if not (eyes := output.with_name("eyes")).exists():
            run(tool, "simulate", "-o", eyes, "--seconds", "2")
        flags += ["--calib", eyes]
    run(tool, "export", tree / inputs.checkpoint, *flags, *shlex.split(inputs.export_flags), cwd=cwd)
    return output


def in_repository(path: str) -> str:
    """From its root, so that the base has a copy of its own."""
    relative = os.path.relpath(path) if path else ""
    if Path(relative).parts[:1] == ("..",):
        raise Stop(f"{path} lies outside the repository, so the base and the head would share it.")
    return relative


def gate(inputs: Inputs, work: Path) -> bool:
    if bool(inputs.checkpoint) == bool(inputs.engine):
        raise Stop("Give one of the inputs checkpoint and engine.")
    if not inputs.base.strip("0"):  # the first push of a branch has zeros
        annotate("warning", "compared nothing", "This event names no earlier commit. Give the input base.")
        return True
    own = ("checkpoint", "engine", "recipe", "requirements")
    inputs = replace(inputs, **{name: in_repository(getattr(inputs, name)) for name in own})
    model, trees = inputs.checkpoint or inputs.engine, {"base": work / "base", "head": Path.cwd()}
    if not Path(model).is_file():
        raise Stop(f"The repository has no file {model}. Check the path, and check the code out first.")
    check_out(inputs.base, trees["base"])
    if not (trees["base"] / model).is_file():
        annotate("warning", "compared nothing", f"The base has no {model}.")
        return True

    pythons = dict.fromkeys(trees, install(work / "head-venv", trees["head"], inputs))
    if inputs.requirements:
        pythons["base"] = install(work / "base-venv", trees["base"], inputs)
    tool, results, made = pythons["head"].with_name("tdt-deploy"), work / "results", work / "engines"
    for folder in (results, made):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    engines = {side: tree / model for side, tree in trees.items()}
    if inputs.checkpoint:
        engines = {side: export(pythons[side], trees[side], inputs, made / side) for side in trees}

    data = [f"--{flag}={value}" for flag in ("data", "split") if (value := getattr(inputs, flag))]
    apart = ["--base-python", pythons["base"]] if inputs.requirements else []
    saved, summary = results / "comparison.json", results / "summary.md"
    flags = [f"--threshold={inputs.threshold}", *shlex.split(inputs.flags)]
    try:  # the last of a repeated flag holds, and these two files are read below
        run(tool, "compare", *engines.values(), *data, *apart, *flags, "--json", saved, "--markdown", summary)
    except Stop:  # every verdict but a pass has an exit code of its own
        if not saved.exists():
            raise
    [finding] = json.loads(saved.read_text(encoding="utf-8"))["findings"]
    level = LEVELS[finding["verdict"]]
    annotate(level, finding["verdict"], finding["reason"])
    append("GITHUB_STEP_SUMMARY", summary.read_text(encoding="utf-8"))
    append("GITHUB_OUTPUT", f"verdict={finding['verdict']}\nresults={results}")
    if level == "error":  # the layers' times say why
        both = [f"--engine={engine}" for engine in engines.values()]
        try:
            run(tool, "bench", *both, "--profile", "--processes=1", "--html", results / "report.html")
        except Stop as stop:
            annotate("warning", "wrote no report", str(stop))
    return level != "error"


def main() -> None:
    work = Path(os.environ["RUNNER_TEMP"], "tdt-deploy")
    try:
        sys.exit(0 if gate(Inputs(**json.loads(os.environ["TDT_INPUTS"])), work) else 1)
    except Stop as stop:
        annotate("error", "could not run", str(stop))
        sys.exit(2)


if __name__ == "__main__":
    main()
