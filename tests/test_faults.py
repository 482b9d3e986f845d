"""Ctrl-C, a kill and a full disk leave the old output or the new one, never a part."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
from recordings import write_dataset

from tdt_deploy import BadInput, export
from tdt_deploy.files import write_atomic
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.outputs import TRACK, check_output

WRITERS = {
    "out.onnx": "export {checkpoint} -o out.onnx --window 10 --calib {data}",
    "ranges.json": "calibrate {checkpoint} --data {data} -o ranges.json",
    "out.csv": "track {data} --engine {engine} -o out.csv",
    "rows.csv": "track {data} --engine {engine} --format challenge --postprocess -o rows.csv",
    "score.json": "score {track} --truth {data} --json score.json",
    "bench.json": "bench --engine {engine} --seconds 0.05 --processes 1 --json bench.json",
}
FAULTS = {130: KeyboardInterrupt(), 3: OSError(errno.ENOSPC, "No space left on device")}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, small_checkpoint, cli):
    folder = tmp_path_factory.mktemp("inputs")
    data = write_dataset(folder / "data", frames=10)
    export(small_checkpoint, folder / "a.onnx", window=10, calib=probe_frames(10))
    cli("track", data, "--engine", folder / "a.onnx", "-o", folder / "a.csv")
    return {
        "checkpoint": small_checkpoint,
        "data": data,
        "engine": folder / "a.onnx",
        "track": folder / "a.csv",
    }


@pytest.mark.parametrize("code", FAULTS)
@pytest.mark.parametrize("output", WRITERS)
def test_a_fault_while_writing_keeps_the_old_output(tmp_path, cli, inputs, monkeypatch, output, code):
    def fail_in_the_output_folder(descriptor):
        if list(tmp_path.glob("*.partial")):
            raise FAULTS[code]

    monkeypatch.chdir(tmp_path)
    words = [word.format(**inputs) for word in WRITERS[output].split()]
    cli(*words)
    (tmp_path / output).write_bytes(old := (tmp_path / output).read_bytes() + b"\n")
    monkeypatch.setattr(os, "fsync", fail_in_the_output_folder)
    result = cli(*words, code=code)
    assert ("disk is full" if code == 3 else "Interrupted") in result.output
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {output: old}


OUTPUTS = {
    "export {checkpoint} -o": ".onnx",
    "build {engine} -o": ".engine",
    "calibrate {checkpoint} --data {data} -o": ".json",
    "tune {checkpoint} --data {data} -o": ".onnx",
    "track {data} --engine {engine} -o": ".csv",
    "track {data} --engine {engine} --format challenge -o": ".csv",
    "score {track} --truth {data} --json": ".json",
    "bench --engine {engine} --json": ".json",
    "bench --engine {engine} --html": ".html",
    "bench --engine {engine} --markdown": ".md",
    "bench --engine {engine} --benchmark-json": ".json",
    "compare {engine} {engine} --json": ".json",
    "compare {engine} {engine} --markdown": ".md",
}
OTHER_FILES = [
    b"x,y\n1,2\n",
    b"row_id,x,y\n0,34.875,22.625\n",
    b"t,x,y,p\n0,1,2,1\n",
    b'{"format": 1, "limit": []}',
    b"[1]",
    b"PK\3\4\xff",
]


@pytest.mark.parametrize("command", OUTPUTS)
def test_a_wrong_output_is_refused_and_nothing_is_lost(tmp_path, cli, inputs, monkeypatch, command):
    def refusal(output):
        return cli(*(word.format(**inputs) for word in command.split()), output, code=2).output

    monkeypatch.chdir(tmp_path)
    mine = Path("mine" + OUTPUTS[command])
    for content in OTHER_FILES:
        mine.write_bytes(content)
        assert f"would replace {mine}" in refusal(mine)
        assert mine.read_bytes() == content
    assert "names a folder" in refusal("out/")
    assert "standard output" in refusal("-")
    assert "Cannot write" in refusal(mine / mine)
    assert "Cannot write" in refusal("n" * 300 + mine.suffix)
    (loop := mine.with_stem("loop")).symlink_to(loop)
    assert "Cannot write" in refusal(loop)
    if not command.startswith("tune"):  # it adds the winner's suffix
        assert "must end in" in refusal("eye.mp4")
    assert {*Path().iterdir()} == {mine, loop}


def test_a_kill_while_writing_keeps_the_old_output(tmp_path):
    script = """
import sys
from tdt_deploy.files import atomic_path
with atomic_path("out") as scratch:
    scratch.write_text("part")
    print(flush=True)
    sys.stdin.read()
"""
    (tmp_path / "out").write_text("old")
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.readline().isspace()
        child.kill()
        child.wait()
    assert (tmp_path / "out").read_text() == "old"


def test_outputs_that_cannot_be_files(tmp_path):
    (tmp_path / "file").write_text("kept")
    with pytest.raises(BadInput, match="not a plain file"):
        write_atomic(tmp_path, "new")
    with pytest.raises(BadInput, match="Cannot write"):
        write_atomic(tmp_path / "file" / "below", "new")
    os.link(tmp_path / "file", tmp_path / "link")
    with pytest.raises(BadInput, match="also an input"):
        check_output(tmp_path / "link", TRACK, [None, tmp_path / "file"])


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path, cli):
    (tmp_path / "ranges.json").write_text("mine")
    assert "holds other files" in cli("demo", "-o", tmp_path, code=2).output
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_empty_working_folder_is_filled_and_not_replaced(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("simulate", "-o", ".", "--recordings", 1, "--seconds", 0.1)
    assert [path.name for path in Path().iterdir()] == ["event_data"]
