import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from recordings import write_dataset, write_recording
from seeded import SMALL, seeded_network

from tdt_deploy import Data, Tracker, bench, export
from tdt_deploy.metrics import accuracy
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.spec import Variant
from tdt_deploy.storage import bundled_recipes
from tdt_deploy.training import loop
from tdt_deploy.training.recipe import Recipe, load_recipe
from tdt_deploy.training.start import starting_network

pytestmark = pytest.mark.usefixtures("brief")

WIDTHS = """
[widths]
spatial = [4, 4, 8]
temporal = [4, 4, 8]
gru = 8
head = 16
mamba_inner = 16
mamba_state = 4
"""
TINY = f'precision = "fp32"\nvalidations = 2\n{WIDTHS}[[phase]]\nsteps = 2\nbatch = 2\nwindow = 4\n'
PHASED = f"""without = ["filter"]\noptimizer = "muon"\n{TINY}
[[phase]]\nsteps = 4\nbatch = 2\nwindow = 6\nfrozen_stages = 1\nfixed_norms = true\nsigma_px = [2, 1]"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset("data", ("1_1", "2_1", "3_1"))
    Path("tiny.toml").write_text(TINY)
    Path("phased.toml").write_text(PHASED)


@pytest.fixture
def train(cli):
    def run(*flags, output="run", recipe="phased.toml", data="data", code=0):
        return cli(
            "train", data, "-o", output, "--recipe", recipe, "--device", "cpu", *flags, code=code
        ).output

    return run


def weights(path):
    return load_checkpoint(path).network.state_dict()


def same(one, other):
    return all(map(torch.equal, weights(one).values(), weights(other).values()))


def reports(folder):
    return json.loads(Path(folder, "history.json").read_text())["reports"]


def test_the_bundled_recipes_are_valid_and_the_default_is_the_papers():
    assert {"paper", "cpu", "demo"} <= bundled_recipes("train").keys()
    for name in bundled_recipes("train"):
        starting_network(load_recipe(name), None)
    assert load_recipe("paper") == load_recipe() == Recipe()


def test_it_learns_and_reports_what_tracking_the_best_checkpoint_scores(train):
    settings = 'without = ["filter"]\nfeature_dropout = 0\nhead_dropout = 0\nsmooth_heads = true\n'
    Path("learn.toml").write_text(
        f"{settings}{TINY}[augment]\nmirror_x = false\nmirror_y = false\nrotate_deg = 0"
    )
    write_dataset("data/more", ("4_1", "5_1", "6_1", "7_1"), frames=60)
    Path("val.txt").write_text("2_1\n")
    flags = ("--val-split", "val.txt", "--steps", 60, "--batch", 6, "--window", 3, "--learning-rate", 0.01)
    output = train(*flags, recipe="learn.toml")
    assert "on 6 recordings" in output and "p10" in output
    [held_out] = Data("data/2_1").recordings()
    scored = accuracy(Tracker.open("run/best.pth").track(held_out).network_xy, held_out.truth().xy)
    assert scored.mean_px == pytest.approx(
        min(row["accuracy"]["mean_px"] for row in reports("run")), abs=0.05
    )
    assert scored.mean_px < 0.6 * accuracy(np.tile([40, 30], (30, 1)), held_out.truth().xy).mean_px
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        "best.pth",
        "last.pth",
        "history.json",
        "state.pt",
    }


VARIANTS = {
    Variant(filter=True): ("--window", 100, "--batch", 1),
    Variant(): ("--without", "filter"),
    Variant(filter=True, mamba=False): ("--without", "mamba", "--window", 100, "--batch", 1),
    Variant(temporal=False): ("--without", "temporal", "--without", "filter"),
    Variant(representation="event_frame"): ("--without", "filter", "--representation", "event_frame"),
    Variant(representation="voxel_grid"): ("--without", "filter", "--representation", "voxel_grid"),
}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_checkpoint_records_its_variant(train, variant):
    train(*VARIANTS[variant], recipe="tiny.toml")
    assert load_checkpoint("run/best.pth").network.variant == variant


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_every_variant_calibrates_exports_and_benches(cli, train, variant):
    train(*VARIANTS[variant], recipe="tiny.toml")
    cli("calibrate", "run/last.pth", "--data", "data", "-o", "ranges.json")
    export("run/last.pth", "a.onnx", precision="int8", calib="ranges.json", max_drift=100)
    [result] = bench(["a.onnx"], data="data", seconds=0.1, processes=1).results
    assert result.accuracy.frames == 90 and result.latency_ms.p50 > 0


@pytest.mark.parametrize("stop", [1, 3, 5])
def test_a_stopped_run_resumes_into_the_same_run(train, monkeypatch, stop):
    def interrupt(label, done, total):
        if label.startswith("Step") and done > stop:
            raise KeyboardInterrupt

    train(output="whole")
    monkeypatch.setattr(loop, "SAVE_EVERY_S", -1)
    with pytest.raises(KeyboardInterrupt):
        loop.train("data", "run", load_recipe("phased.toml"), device="cpu", progress=interrupt)
    assert f"resuming after step {stop}" in train("--resume")
    assert same("run/last.pth", "whole/last.pth") and same("run/best.pth", "whole/best.pth")
    assert reports("run") == reports("whole")


@pytest.mark.slow
def test_a_killed_process_resumes_into_the_same_run(train):
    flags = ("--steps", "30", "--threads", str(torch.get_num_threads()), "--device", "cpu")
    command = [sys.executable, "-m", "tdt_deploy", "train", "data", "-o", "run", "--recipe", "phased.toml"]
    with subprocess.Popen([*command, *flags]) as process:
        while not Path("run/last.pth").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert "resuming after step 30" in train(*flags, "--resume")
    train(*flags, output="whole")
    assert same("run/last.pth", "whole/last.pth") and same("run/best.pth", "whole/best.pth")


@pytest.mark.slow
def test_two_processes_under_torchrun_learn_what_one_does(train):
    train(output="first")
    # With fixed norms and no dropout, two halves of a batch add up to the whole.
    settings = 'feature_dropout = 0\nhead_dropout = 0\nprecision = "fp32"\nvalidations = 1\n'
    phase = "[[phase]]\nsteps = 3\nbatch = 4\nwindow = 4\nfixed_norms = true\n"
    Path("exact.toml").write_text(f"{settings}{phase}{phase}frozen_stages = 1")
    train("--init", "first/last.pth", recipe="exact.toml", output="one")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = "--nproc-per-node 2 -m tdt_deploy train data -o two --recipe exact.toml --init first/last.pth"
    done = subprocess.run(
        [*launch, *command.split(), "--device=cpu"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("in 2 processes") == 1
    first, one, two = (
        torch.cat([value.flatten() for value in weights(f"{run}/last.pth").values()])
        for run in ("first", "one", "two")
    )
    assert (two - one).norm() < 0.02 * (one - first).norm()
    assert reports("two")[-1]["loss"] == pytest.approx(reports("one")[-1]["loss"], rel=1e-3)


def test_a_run_is_neither_overwritten_nor_resumed_with_other_settings_or_data(train):
    train()
    shutil.copytree("run", "before")
    assert "Add --resume" in train(code=2)
    assert "other settings: seed" in train("--resume", "--seed", 1, code=2)
    labels = Path("data/1_1/label.txt")
    labels.write_text(labels.read_text().replace("320", "321"))
    assert "recordings or labels" in train("--resume", code=2)
    Path("run/state.pt").unlink()
    assert "no state.pt" in train("--resume", "--init", "run/best.pth", code=2)
    assert same("run/last.pth", "before/last.pth")


def test_a_run_resumes_with_its_own_start_or_none_but_no_other(train):
    train(output="one")
    train("--seed", 1, output="other")
    train("--init", "one/last.pth")
    assert "other settings: --init" in train("--init", "other/last.pth", "--resume", code=2)
    for flags in (("--init", "one/last.pth"), ()):
        assert "resuming after step 6" in train(*flags, "--resume")


def test_a_step_is_limited_by_its_frames_and_not_by_an_engines_batch(train):
    train("--batch", 65, "--steps", 1)
    assert "16000 frames a step" in train("--batch", 4001, output="large", code=2)


def test_fine_tuning_starts_from_the_checkpoint_and_the_seed_matters(train):
    train()
    train("--seed", 1, output="other")
    train("--seed", 1, "--init", "run/last.pth", "--learning-rate", 1e-6, output="tuned")
    start, other, tuned = (
        weights(f"{run}/last.pth")["gru.weight_hh_l0"] for run in ("run", "other", "tuned")
    )
    assert 0 < (tuned - start).abs().max() < 1e-4 and (other - start).abs().max() > 0.1
    flags = ("--init", "run/last.pth", "--representation", "event_frame")
    assert "reads the binary_map" in train(*flags, output="wrong", code=2)


def test_the_best_checkpoint_is_never_worse_than_the_start(train, monkeypatch):
    train()
    errors_px = iter([1.0, 3.0, 2.0])
    monkeypatch.setattr(
        loop, "validate", lambda *_: accuracy(np.array([[next(errors_px), 0]]), np.zeros((1, 2)))
    )
    assert "No step did better" in train("--init", "run/last.pth", output="tuned")
    assert same("tuned/best.pth", "run/last.pth") and not same("tuned/last.pth", "run/last.pth")
    assert [row["step"] for row in reports("tuned")] == [0, 3, 6]


@pytest.mark.parametrize(
    ("recipe", "flags", "scratch", "tuning"),
    [
        ("", {}, 2e-3, 2e-4),
        ("learning_rate = 2e-3", {}, 2e-3, 2e-3),
        ("learning_rate = 0.1\ninit_learning_rate = 0.2", {}, 0.1, 0.2),
        ("learning_rate = 0.1\ninit_learning_rate = 0.2", {"learning_rate": 0.3}, 0.3, 0.3),
    ],
)
def test_a_learning_rate_that_the_user_gives_holds_for_fine_tuning_too(recipe, flags, scratch, tuning):
    Path("r.toml").write_text(f"seed = 0\n{recipe}")
    found = load_recipe("r.toml", **flags)
    assert (found.learning_rate, found.init_learning_rate) == (scratch, tuning)


def test_fine_tuning_takes_a_tenth_of_the_rate_and_an_older_run_resumes_at_its_own(train, monkeypatch):
    def rate(recipe, step, steps):
        rates.append(recipe.learning_rate)
        if step == 4 and len(rates) == 5:
            raise KeyboardInterrupt
        return recipe.learning_rate

    assert {load_recipe(name).init_learning_rate for name in bundled_recipes("train")} == {2e-4}
    train(output="start")
    rates = []
    monkeypatch.setattr(loop, "learning_rate", rate)
    train("--init", "start/last.pth", code=130)
    state = torch.load("run/state.pt")
    history = json.loads(state["history"])
    del history["fine_tuning"], history["recipe"]["init_learning_rate"], history["reports"][0]
    torch.save(state | {"history": json.dumps(history)}, "run/state.pt")
    train("--init", "start/last.pth", "--resume")
    assert rates == [2e-4] * 5 + [2e-3] * 3


def test_a_second_run_into_the_same_folder_is_refused(train):
    def start_another(label, done, total):
        if not refusals:  # as the first builds its frames, before it has saved anything
            refusals.extend(
                train(*flags, code=2) for flags in [(), ("--resume",)] if label != "Reading labels"
            )

    refusals = []
    loop.train("data", "run", load_recipe("phased.toml"), device="cpu", progress=start_another)
    assert ["Another run is training" in text for text in refusals] == [True, True]
    assert "resuming after step 6" in train("--resume")


@pytest.mark.parametrize(("step", "advice"), [(0, "--batch."), (4, "--init run/last.pth.")])
def test_out_of_memory_gives_advice_that_works(train, monkeypatch, step, advice):
    def rate(recipe, at, steps):
        return torch.empty(1 << 60, dtype=torch.uint8) if at == step else 1e-3

    train(output="start")
    with monkeypatch.context() as patch:
        patch.setattr(loop, "learning_rate", rate)
        output = train("--init", "start/last.pth", code=3)
    assert "ran out of memory" in output and output.rstrip().endswith(advice)
    if step:
        train("--batch", 1, "--init", "run/last.pth", output="next")
    else:
        train("--batch", 1, data="data/1_1")
        assert not Path("run/best.pth").exists()  # the first try's


def test_checkpoints_can_be_in_the_authors_layout_or_fp16(train, golden):
    train("--format", "authors")
    assert torch.load("run/best.pth").keys() == torch.load(golden / "checkpoint.pth").keys()
    train("--format", "fp16", output="half")
    torch.testing.assert_close(
        weights("half/last.safetensors"), weights("run/last.pth"), atol=1e-3, rtol=1e-3
    )


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(train, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda recipe, step, steps: 1e-3 if step < 3 else 1e30)
    output = train(code=1)
    assert "diverged at step" in output and "last.pth is the last good" in output
    assert [row["step"] for row in reports("run")] == [3] and same("run/last.pth", "run/best.pth")


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run_resumes(train, monkeypatch):
    write = Path.write_bytes

    def fill(path, content):
        if Path("run/best.pth").exists():
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        assert "disk is full" in train(code=3)
    assert same("run/last.pth", "run/best.pth") and not list(Path("run").glob("*.partial"))
    assert "resuming after step 3" in train("--resume")


def test_recordings_without_labels_are_named_and_a_copy_of_a_held_out_one_does_not_teach(train):
    write_recording("data", "4_1", seed=9, labels="zeros")
    write_recording("elsewhere", "copy", seed=0)
    output = train("--val", "elsewhere")
    assert "want of labels: 4_1" in output and "on 2 recordings" in output
    assert "no labels (or only zeros) for 4_1" in train(data="data/4_1", output="none", code=2)
    assert "no validation" in train(data="data/1_1", output="single")
    assert not Path("single/best.pth").exists()


def test_bad_data_is_refused_before_any_work(train):
    Path("empty").mkdir()
    assert "in or under empty" in train(data="empty", code=2)
    assert "also held out" in train("--val", "data", code=2)
    Path("data/3_1/label.txt").write_text("(300, 200, 0)\n" * 70)
    assert "has 70 labels, but its recording has 30 slices" in train(code=2)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("learning_rat = 1", (), "Did you mean 'learning_rate'"),
        ("[widths]\ngru = 0", (), "widths"),
        ("[[phase]]\nfrozen_stages = 1", (), "Give --init"),
        ("seed = 1", ("--window", 8), "--without filter"),
        ("seed = 1", ("--learning-rate", "nan"), "learning_rate"),
        ("seed = 1", ("--format", "authors", "--without", "mamba"), "authors' layout"),
    ],
)
def test_bad_settings_are_refused_before_any_work(train, recipe, flags, message):
    Path("bad.toml").write_text(recipe)
    assert message in train(*flags, recipe="bad.toml", code=2)
    assert not Path("run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_missing_gpu_is_not_replaced_by_the_cpu(train):
    assert "no CUDA GPUs" in train("--device", "cuda", code=3)


def test_a_trained_filter_that_the_recipe_drops_is_named(tmp_path, cli):
    save_checkpoint(seeded_network(Variant(filter=True), SMALL), tmp_path / "full.pth")
    data = write_dataset(tmp_path / "eyes")
    shown = cli("train", data, "-o", tmp_path / "run", "--init", tmp_path / "full.pth", "--recipe", "cpu",
                "--steps", 1, "--batch", 1, "--window", 4).output  # fmt: skip
    assert "the trained filter block" in shown
