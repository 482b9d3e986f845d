"""action.yml's script, run for real on a small repository, as a runner would run it."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch
import yaml
from toy_engines import tool, toy_engine

from tdt_deploy.manifest import read_graph
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint

ROOT = Path(__file__).parents[1]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *map(str, arguments)], text=True).strip()


@pytest.fixture(scope="module")
def runner_temp(tmp_path_factory):
    """Its environment borrows our packages, so that pip has only tdt-deploy itself to install."""
    folder = tmp_path_factory.mktemp("runner")
    venv.create(home := folder / "tdt-deploy" / "head-venv", symlinks=True)
    next(home.glob("lib/*/site-packages")).joinpath("ours.pth").write_text("\n".join(site.getsitepackages()))
    return folder


@pytest.fixture
def pull_request(tmp_path, runner_temp, monkeypatch):
    """Commits what each function writes, and runs the action in a shallow clone of the second commit."""

    def run(write_base, write_head, **given):
        git("init", "-q", tmp_path / "origin")
        monkeypatch.chdir(tmp_path / "origin")
        for write in (write_base, write_head):
            write()
            git("add", "-A")
            git("commit", "-q", "--allow-empty", "-m", "change")
        inputs = {name: about.get("default", "") for name, about in ACTION["inputs"].items()}
        inputs |= {"base": git("rev-parse", "HEAD~")} | given
        git("clone", "-q", "--depth=1", (tmp_path / "origin").as_uri(), tmp_path / "clone")
        files = {name: tmp_path / name for name in ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
        environment = os.environ | files | {"TDT_INPUTS": json.dumps(inputs), "RUNNER_TEMP": runner_temp}
        environment |= {"GITHUB_ACTION_PATH": ROOT, "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
        [step] = ACTION["runs"]["steps"]
        done = subprocess.run(
            ["bash", "-c", step["run"]],
            cwd=tmp_path / "clone",
            env=environment,
            capture_output=True,
            text=True,
        )
        texts = [path.read_text(encoding="utf-8") if path.exists() else "" for path in files.values()]
        return done.returncode, done.stdout + done.stderr, dict(re.findall("(.*?)=(.*)", texts[0])), texts[1]

    return run


@pytest.mark.slow
def test_a_slower_engine_fails_with_a_report(pull_request, tmp_path):
    code, log, outputs, summary = pull_request(
        lambda: toy_engine("my model.onnx"),
        lambda: toy_engine("my model.onnx", work=9),
        engine=str(tmp_path / "clone" / "my model.onnx"),
    )
    assert code == 1 and "::error title=tdt-deploy regression::Latency changed by +" in log
    assert outputs["verdict"] == "regression" and "regression" in summary
    assert Path(outputs["results"], "report.html").exists()


@pytest.mark.slow
def test_a_broken_checkpoint_fails(pull_request, runner_temp):
    network = load_checkpoint("demo-live").network

    def reverse_a_head():
        with torch.no_grad():
            for values in network.fc_1[-1].parameters():
                values.copy_(values.flip(0))
        save_checkpoint(network, "a.safetensors")

    code, log, _, _ = pull_request(
        lambda: save_checkpoint(network, "a.safetensors"),
        reverse_a_head,
        checkpoint="a.safetensors",
        recipe="live",
        export_flags="--precision fp32",
        flags="--seconds 1",
    )
    assert read_graph(runner_temp / "tdt-deploy" / "engines" / "head.onnx")[1].precision == "fp32"
    assert code == 1 and "does not follow the eye in x" in log


@pytest.mark.slow
def test_an_inconclusive_run_is_a_warning(pull_request):
    code, log, outputs, _ = pull_request(
        lambda: toy_engine("a.onnx", work=9),
        lambda: toy_engine("a.onnx", (41, 21)),
        engine="a.onnx",
        flags="--json b.json --seconds 1",
    )
    assert (
        code == 0
        and outputs["verdict"] == "inconclusive"
        and "::warning title=tdt-deploy inconclusive" in log
    )


def test_the_first_model_has_nothing_to_be_compared_with(pull_request):
    code, log, outputs, _ = pull_request(lambda: None, lambda: toy_engine("a.onnx"), engine="a.onnx")
    assert code == 0 and "::warning" in log and not outputs


def test_a_wrong_path_fails_and_stays_text(pull_request):
    code, log, _, _ = pull_request(lambda: None, lambda: None, engine="a\n::notice::$(b).onnx")
    assert code == 2 and len(log.splitlines()) == 1 and "a%0A::notice::$(b).onnx" in log


def test_the_manuals_workflow_and_the_action_pass_actionlint(tmp_path):
    page = (ROOT / "docs" / "regressions.md").read_text(encoding="utf-8")
    [workflow] = re.findall(r"^```yaml\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    git("init", "-q", tmp_path)
    shutil.copy(ROOT / "action.yml", tmp_path)
    (tmp_path / ".github" / "workflows").mkdir(parents=True)
    (tmp_path / ".github" / "workflows" / "a.yml").write_text(re.sub(r"OWNER/tdt-deploy@\S+", "./", workflow))
    done = subprocess.run([tool("actionlint")], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
