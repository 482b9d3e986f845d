import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from recordings import pupil_path, write_dataset

from tdt_deploy import BadInput, Data, Tracker, compress, export, load_recipe, simulate, storage
from tdt_deploy.architecture import paper_network
from tdt_deploy.metrics import accuracy
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.simulator.recordings import simulate_frames
from tdt_deploy.training import distil, loop
from tdt_deploy.training.start import starting_network
from tdt_deploy.training.students import student_recipe
from tdt_deploy.workflows import compress as compressing
from tdt_deploy.workflows import judge_student

RECIPE = """learning_rate = 1e-2
smooth_heads = true
map_loss = 1
feature_dropout = 0
head_dropout = 0
precision = "fp32"
validations = 4
augment = {mirror_x = false, mirror_y = false, rotate_deg = 0}
network = {convs = [{width = 8, kernel = [1, 9, 9], stride = 3}], features = 128, gru = 16, head = 32}
phase = [{steps = 8, batch = 8, window = 4}]
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), frames=300)


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """A toy student, whose steps are the recipe's and not the clock's."""
    monkeypatch.setattr(compressing, "fit_to_time", lambda recipe, *_: recipe)
    monkeypatch.setattr(judge_student, "_TIMING_S", 0.01)
    (tmp_path / "toy.toml").write_text(RECIPE)
    return {"size": tmp_path / "toy.toml", "minutes": 0.1}


@pytest.mark.slow
def test_a_run_that_loses_too_much_is_kept_and_more_minutes_extend_it(
    tmp_path, cli, small_checkpoint, data, quick
):
    output, run = tmp_path / "a.safetensors", tmp_path / "a.safetensors.run"
    unlabelled = write_dataset(tmp_path / "unlabelled", frames=300, labels=None)
    command = ["compress", small_checkpoint, "--data", unlabelled, "-o", output, "--size", quick["size"]]
    shown = cli(*command, "--minutes", 0.1, "--max-loss", 0, code=1).output
    assert "the error was not measured" in shown and "more --minutes" in shown and not output.exists()
    cli(*command, "--minutes", 0.2, "--max-loss", 0, code=1)
    assert json.loads((run / "round-2" / "history.json").read_text())["fine_tuning"]
    with pytest.raises(BadInput, match="another teacher, student or data"):
        compress(small_checkpoint, data / "1_1", output, **quick)
    assert "a run of 0.2 minutes" in cli(*command, "--minutes", 0.1, code=2).output
    assert "another teacher, student or data" in cli(*command, "--crop", "320x240+0+0", code=2).output
    assert "loss" not in cli(*command, "--minutes", 0.2, "--max-loss", 99).output  # no step is left to take
    assert not run.exists() and load_checkpoint(output).network.architecture.features == 128


@pytest.mark.slow
def test_it_resumes_to_the_same_student(tmp_path, small_checkpoint, data, quick, monkeypatch):
    def stop(label, done, total):
        if label.startswith("Step 6"):
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        compress(small_checkpoint, data, tmp_path / "a.safetensors", progress=stop, max_loss=99, **quick)
    lines = []
    for name in ("a", "b"):
        compress(
            small_checkpoint, data, tmp_path / f"{name}.safetensors", log=lines.append, max_loss=99, **quick
        )
    assert "resuming after step 5" in lines[0]
    a, b = (load_checkpoint(tmp_path / f"{name}.safetensors").network.state_dict() for name in "ab")
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("lookahead", [0, 2])
def test_a_live_student_is_causal_and_is_judged_as_a_step(tmp_path, small_checkpoint, data, quick, lookahead):
    teacher = "demo-live" if lookahead else small_checkpoint  # one that cannot look as far ahead
    quick["size"].write_text(RECIPE.replace("[1, 9, 9]", "[3, 9, 9]"))
    done = compress(
        teacher,
        data,
        tmp_path / "a.safetensors",
        live=True,
        lookahead=lookahead,
        max_loss=99,
        **quick,
    )
    network, frames = load_checkpoint(done.path).network, torch.tensor(probe_frames(12))[None]
    changed = torch.cat([frames[:, :8], frames[:, 8:].flip(-1)], 1)
    with torch.no_grad():
        differs = (network(frames)[0] - network(changed)[0]).abs().amax((0, 2)) > 1e-5
    assert done.live and differs.tolist().index(True) == 8 - lookahead
    live = export(done.path, tmp_path / "a.onnx", live=True, max_drift=9).manifest.live
    assert (live.form, live.lookahead) == ("causal", lookahead)


@pytest.mark.parametrize(
    ("flags", "words"), [("--lookahead 1", "Add --live"), ("--live --lookahead 11", "0 to 10")]
)
def test_a_lookahead_is_checked_at_once(tmp_path, cli, data, flags, words):
    command = ["compress", "demo", "--data", data, "-o", tmp_path / "a.safetensors", *flags.split()]
    assert words in cli(*command, code=2).output


def test_a_refusal_for_short_recordings_leaves_no_run_in_the_way(tmp_path, small_checkpoint, quick):
    short, output = write_dataset(tmp_path / "short", frames=100), tmp_path / "a.safetensors"
    with pytest.raises(BadInput, match="Give --val"):
        compress(small_checkpoint, short, output, **quick)
    assert compress(small_checkpoint, short, output, validation=short / "1_1", max_loss=99, **quick).passed


def test_it_judges_on_frames_that_it_did_not_learn(tmp_path, small_checkpoint, data):
    recordings, teacher = Data(data).recordings(), load_checkpoint(small_checkpoint)
    parts = distil.real_clips(tmp_path, teacher, recordings, [], 600, torch.device("cpu"), lambda *_: None)
    learnt, judged = (
        {frame.tobytes() for clip in part for frame in clip.window(0, 100)[0]} for part in parts
    )
    assert (len(learnt), len(judged)) == (400, 200) and not learnt & judged
    np.testing.assert_allclose(parts[1][0].xy, pupil_path(300)[200:] / 8)


@pytest.mark.parametrize(("labels", "clips"), [({}, 4), ({"labels": None}, 1)])
def test_a_slow_teacher_leaves_clips_to_their_labels(tmp_path, small_checkpoint, monkeypatch, labels, clips):
    monkeypatch.setattr(distil, "_TEACHER_START_S", 1e-9)
    monkeypatch.setattr(distil, "_TEACHER_S_A_FRAME", 0)
    recordings = Data(write_dataset(tmp_path / "data", frames=300, **labels)).recordings()
    learnt, _ = distil.real_clips(
        tmp_path, load_checkpoint(small_checkpoint), recordings, [], 600, torch.device("cpu"), lambda *_: None
    )
    assert len(learnt) == clips and all(np.isfinite(clip.xy).all() for clip in learnt)


@pytest.mark.slow
def test_with_no_labels_a_student_learns_its_teachers_positions(tmp_path, quick, monkeypatch):
    monkeypatch.setattr(compressing, "_SIMULATED_SHARE", 0)  # so that only the teacher can teach
    [eye] = simulate(tmp_path / "eye", 1, 6, seed=5)
    truth = Data(eye).recordings()[0].truth().xy
    (eye / "label.txt").unlink()
    quick["size"].write_text(RECIPE.replace("steps = 8", "steps = 600"))
    done = compress("demo", eye, tmp_path / "a.safetensors", max_loss=99, **quick)
    assert done.student.accuracy is None and done.student.multiply_adds < done.teacher.multiply_adds / 100
    with Tracker.open(export(done.path, tmp_path / "a.onnx").paths[0]) as tracker:
        error = accuracy(tracker.track(eye).network_xy, truth).mean_px
    assert error < 0.6 * accuracy(np.broadcast_to(truth.mean(0), truth.shape), truth).mean_px


def test_a_label_is_averaged_with_the_teacher_or_overrules_it():
    frames, _ = simulate_frames(3, 0, 3, "binary_map")
    teacher = distil.Teacher(load_checkpoint("demo").network, torch.device("cpu"))
    own = teacher.targets(frames, np.full((3, 2), np.nan))
    labels = own + np.array([[1, 0], [9, 0], [np.nan, np.nan]])
    np.testing.assert_allclose(teacher.targets(frames, labels) - own, [[0.5, 0], [9, 0], [0, 0]], atol=1e-6)


def test_simulated_frames_are_those_of_the_files(tmp_path):
    [recording] = Data(simulate(tmp_path, 1, 0.3, seed=4)[0]).recordings()
    frames, xy = simulate_frames(4, 0, 30, "binary_map")
    np.testing.assert_array_equal(frames, next(recording.windows(30)).frames)
    np.testing.assert_array_equal(xy, recording.truth().xy)


def test_the_bundled_students_have_a_tenth_of_the_operations():
    assert paper_network().multiply_adds == pytest.approx(265e6, rel=0.01)
    for path in storage.bundled_recipes("students").values():
        assert load_recipe(path).architecture.multiply_adds < 26e6


def test_another_checkpoint_is_never_replaced(tmp_path, cli, data, golden):
    (tmp_path / "a.safetensors").write_bytes((golden / "finetuned.safetensors").read_bytes())
    assert (
        "not a student"
        in cli("compress", "demo", "--data", data, "-o", tmp_path / "a.safetensors", code=2).output
    )


@pytest.mark.parametrize(
    ("live", "representation", "stride", "last"),
    [
        (True, "binary_map", 3, "fc_2"),
        (False, "binary_map", 3, "layernorm"),
        (True, "binary_map", 2, "conv1"),
        (True, "event_frame", 3, None),
    ],
)
def test_a_student_starts_from_the_bundled_layers_that_fit(live, representation, stride, last):
    recipe = student_recipe("small", representation, live, 0)
    first, second, *rest = recipe.network.convs
    network = replace(recipe.network, convs=(first, replace(second, stride=stride), *rest))
    own, bundled = starting_network(replace(recipe, network=network), None)[0], load_checkpoint("demo-live")
    theirs = dict(bundled.network.named_children())
    same = [
        name
        for name, layer in own.named_children()
        if all(map(torch.equal, layer.parameters(), theirs[name].parameters()))
    ]
    assert same == (list(theirs)[: list(theirs).index(last) + 1] if last else [])
