from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from toy_engines import MACHINE, made_up_result, made_up_results

from tdt_deploy import storage
from tdt_deploy.dataset import Truth
from tdt_deploy.errors import BadInput
from tdt_deploy.measure.budget import Budget, check_budget, lacking_for, read_budget
from tdt_deploy.measure.environment import GpuState
from tdt_deploy.measure.movement import Movement
from tdt_deploy.measure.quality import Blinks, Quality
from tdt_deploy.measure.results import Paced

QUALITY = Quality(2.0, 0.2, 0.6, 1, 0.97, 0.6, 0.75, Blinks(4, 3, 5, 2))
PACED = Paced(100, 0, 1, 2, 3, core_share=0.08)
RESULTS = made_up_results(
    made_up_result("models/best.pth", 300, error_px=2.4, drift_px=0.0),
    made_up_result("out/[int8].onnx", 50, error_px=2.5, drift_px=0.1),
    made_up_result(
        "a.engine", 1.5, error_px=2.4, drift_px=0.01, device="cuda", postprocessed=QUALITY, paced=PACED
    ),
    environment=replace(MACHINE, gpu=GpuState("NVIDIA GeForce RTX 4090")),
)


def outcomes(tmp_path, text, has_truth=True):
    path = tmp_path / "budget.toml"
    path.write_text("[[limit]]\n" + text.replace("; ", "\n"))
    lacking = {} if has_truth else lacking_for(None, paced=False)
    budget = read_budget(path, [result.engine for result in RESULTS.results], lacking)
    return [check.met for check in check_budget(budget, RESULTS)]


@pytest.mark.parametrize(
    ("text", "met"),
    [
        ('hardware = "rtx 4090"; max_p50_ms = 1.79', [None, None, True]),
        (r'hardware = "RTX\u00a04090"; max_p50_ms = 1.79', [None, None, True]),
        ('hardware = "CPU 9000"; max_p99_ms = 100', [False, True, None]),
        ('hardware = "CPU 9000"; engine = "*.onnx"; max_frame_ms = 0.4', [False]),
        ('reference = "best.pth"; min_speedup = 6.1', [False, True]),
        ('engine = "[int8].onnx"; reference = "*.pth"; min_speedup = 5.9', [True]),
        ('vector_extensions = ["avx2", "avx"]; max_mean_px = 2.45', [True, False, True]),
        ('vector_extensions = ["avx"]; max_mean_px = 2.45', [None] * 3),
        ('engine = "a.engine"; min_p2 = 0.5; min_p3 = 0.5', [False, True]),
        ("max_drift_px = 0.05", [False, True]),
        ("max_jitter_px = 0.3", [False, False, True]),  # what was not measured is not met
        ('engine = "a.engine"; max_mean_px = 2.1; max_postprocessed_mean_px = 2.1', [False, True]),
        ('engine = "a.engine"; min_blink_precision = 0.7; min_blink_recall = 0.7', [False, True]),
        ('engine = "a.engine"; min_valid = 0.95; max_lag_frames = 0', [True, False]),
        ('hardware = "RTX"; max_core_share = 0.1', [None, None, True]),
    ],
)
def test_limits(tmp_path, text, met):
    assert outcomes(tmp_path, text) == met


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "bounds nothing"),
        ("max_p50_ms = 1.79", "no hardware"),
        ("max_p50 = 1.79", "Did you mean 'max_p50_ms'"),
        ("min_p3 = 91", "share from 0 to 1"),
        ("max_mean_px = nan", "positive number"),
        ("max_mean_px = 2", "needs truth"),
        ("max_drift_px = 2", "needs --data"),
        ("min_p3 = 0", "not 0 itself"),
        ("max_mean_px = 100", "no distance"),
        ('reference = "best.pth"; min_speedup = 0', "positive number"),
        ('hardware = " "; max_p50_ms = 1', "no hardware"),
        (
            'hardware = "CPU"; max_p50_ms = 1; vector_extensions = ["avx512_vnni"]',
            "Did you mean 'avx512vnni'",
        ),
        ("max_jitter_px = 0.3", "needs truth"),
        ("max_lag_frames = 30", "no lag past"),
        ("max_core_share = 0.1", "no hardware"),
        ("min_speedup = 2", "only one of"),
        ('reference = "*"; min_speedup = 2', "exactly one"),
        ('engine = "b.onnx"; reference = "best.pth"; min_speedup = 2', "matches none"),
    ],
)
def test_a_limit_that_cannot_be_checked_is_refused(tmp_path, text, cause):
    with pytest.raises(BadInput, match=cause):
        outcomes(tmp_path, text, has_truth=False)


@pytest.mark.parametrize(
    ("text", "need"),
    [
        ("max_lag_frames = 0", "a saccade"),
        ("min_blink_recall = 0.8", "a closed eye"),
        ('hardware = "CPU"\nmax_core_share = 0.1', "--paced"),
    ],
)
def test_a_limit_on_what_the_run_cannot_show_is_refused(tmp_path, text, need):
    still = Movement.of(Truth(np.ones((20, 2)), np.zeros(20, bool)))
    (tmp_path / "b.toml").write_text(f"[[limit]]\nmax_jitter_px = 1\n{text}")
    with pytest.raises(BadInput, match=f"which needs.*{need}"):
        read_budget(tmp_path / "b.toml", ["a.onnx"], lacking_for([still], paced=False))


def test_the_first_engine_has_no_drift_to_limit(tmp_path):
    with pytest.raises(BadInput, match="which drift is measured from"):
        outcomes(tmp_path, 'engine = "best.pth"; max_drift_px = 0.1')


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "benchmarks").glob("*budget.toml")), ids=str
)
def test_the_bundled_budgets_are_valid(path):
    limits = storage.read_toml(path, Budget, "budget").limit
    names = {name for limit in limits for name in (limit.engine, limit.reference) if name}
    assert read_budget(path, sorted(names), {}).limit
