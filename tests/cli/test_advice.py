"""A message advises only flags that its command has, or names the command that has them."""

import ast
import re
from pathlib import Path

import click
import pytest
import torch
from recordings import make_events, write_dataset, write_recording
from toy_engines import toy_engine

import tdt_deploy
from tdt_deploy import cli as commands
from tdt_deploy.model.checkpoint import load_checkpoint, save_authors_layout

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*[a-z]")
FLAGS = {
    name: {
        flag
        for option in commands.main.get_command(None, name).params
        for flag in option.opts + option.secondary_opts
    }
    for name in commands.COMMANDS
}
JOBS = [
    "export {checkpoint} -o a.onnx --calib {data}",
    "calibrate {checkpoint} --data {data} -o a.json",
    "tune {checkpoint} --data {data} -o a.onnx",
    "bench --engine {checkpoint} --data {data}",
    "compare {checkpoint} {checkpoint} --data {data} --window 5",
    "track {data} --engine {checkpoint} -o a.csv",
    "train {data} --init {checkpoint} -o run",
]
FAULTS = {
    "unknown tensor": {"checkpoint": "extra.pth", "data": "data"},
    "time in seconds": {"checkpoint": "demo", "data": "seconds"},
    "another sensor": {"checkpoint": "demo", "data": "wide"},
    "loop of links": {"checkpoint": "loop.pth", "data": "data"},
}


def foreign_flags(command, message):
    return {
        flag
        for sentence in re.split(r"(?<=[.?])\s+(?=[A-Z])", message)
        for flag in FLAG.findall(sentence)
        if not any(
            flag in FLAGS[name] for name in FLAGS if name == command or name in sentence.lower().split()
        )
    }


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    write_dataset(folder / "data")
    save_authors_layout(load_checkpoint("demo").network, folder / "extra.pth")
    torch.save(torch.load(folder / "extra.pth") | {"extra.weight": torch.ones(1)}, folder / "extra.pth")
    events = make_events().astype([("t", float), *((field, int) for field in "xyp")])
    events["t"] /= 1e6
    write_recording(folder / "seconds", events=events)
    events = make_events()
    events["x"][::7] += 640
    write_recording(folder / "wide", events=events)
    (folder / "loop.pth").symlink_to("loop.pth")
    return folder


def test_a_foreign_flag_is_caught():
    assert foreign_flags("track", "Too large. Lower --batch or --window.") == {"--batch"}
    assert not foreign_flags("track", "It is fixed. Export it with --batch 1.")


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.split()[0])
def test_the_same_fault_gets_advice_that_fits_each_command(cli, faulty, monkeypatch, job, fault):
    monkeypatch.chdir(faulty)
    message = cli(*job.format(**FAULTS[fault]).split(), code=2).output
    assert not foreign_flags(job.split()[0], message), message


@pytest.mark.parametrize(
    "job",
    [
        "track data --engine filter.pth -o a.csv --window 9999",
        "compare filter.pth short.onnx",
        "tune demo --data data -o a.onnx --live --batch 2",
        "tune demo --data data -o a.onnx --lookahead 2",
        "tune demo-live --data data -o a.onnx --live --lookahead 2",
    ],
)
def test_a_wrong_shape_gets_advice_that_fits(cli, faulty, filter_checkpoint, monkeypatch, job):
    monkeypatch.chdir(faulty)
    toy_engine("short.onnx")
    message = cli(*job.replace("filter.pth", str(filter_checkpoint)).split(), code=2).output
    assert not foreign_flags(job.split()[0], message), message


@pytest.mark.parametrize("command", commands.COMMANDS)
def test_advice_on_memory_fits(command):
    assert not foreign_flags(command, commands._MEMORY_ADVICE.get(command, ""))


def test_every_flag_that_an_error_names_exists():
    named = {
        flag
        for path in Path(tdt_deploy.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Raise)
        for flag in FLAG.findall(ast.unparse(node))
    }
    assert len(named) > 20 and named <= set().union(*FLAGS.values())


@pytest.mark.parametrize("name", commands.COMMANDS)
def test_help_shows_every_flag_and_says_what_it_does(cli, name):
    shown = cli(name, "--help").output
    for flag in commands.main.get_command(None, name).params:
        if isinstance(flag, click.Option):
            assert flag.opts[-1] in shown and re.match(r"[\w\"].* .*\.", flag.help or ""), flag.name
