"""Each fused kernel in Triton's interpreter against the network, and compiled for real GPUs."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from seeded import SMALL, seeded

from tdt_deploy import BadInput, Unavailable
from tdt_deploy.architecture import Conv, Widths, paper_network
from tdt_deploy.model.checkpoint import save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.spec import Variant

pytest.importorskip("triton")
import fused_checks
from triton.runtime.errors import OutOfResources

from tdt_deploy.runners.fused import runner as fused_runner
from tdt_deploy.runners.fused.launch import Launch

FP16_ERROR = 3e-3
GRU_ERROR = (
    2e-2  # a narrow seeded GRU has large weights, so its gates' sums of 2,048 rounded terms are large too
)
SHARED_BYTES = 99 << 10  # a block's most on sm86 and sm89, the least of the GPUs that it runs on
ODD = Widths(
    (10, 20, 24), (12, 40, 32), gru=20, head=24, mamba_inner=12, mamba_state=3, mamba_rank=5, mamba_kernel=3
)
NARROW = replace(SMALL, temporal=(16, 16, 128), gru=16, mamba_inner=16, mamba_state=2)
slow = pytest.mark.slow


@contextmanager
def worker(interpret):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", interpret)
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def interpreted():
    with worker("1") as call:
        yield call


@pytest.fixture(scope="module")
def compiling():
    with worker("0") as call:
        yield call


def too_large(errors):
    limits = {"gru": GRU_ERROR}
    return {name: error for name, error in errors.items() if not error < limits.get(name, FP16_ERROR)}


@pytest.mark.parametrize(
    ("variant", "widths", "batch", "window", "every_tiling"),
    [
        (Variant(), ODD, 2, 2, False),
        pytest.param(Variant(), Widths(), 1, 1, True, marks=slow),
        pytest.param(Variant(temporal=False), SMALL, 1, 1, True, marks=slow),
        pytest.param(Variant(representation="voxel_grid"), ODD, 1, 1, False, marks=slow),
    ],
)
def test_convolutions_match(interpreted, variant, widths, batch, window, every_tiling):
    errors = interpreted(fused_checks.conv_errors, variant, widths, batch, window, every_tiling)
    assert len(errors) >= 6 and too_large(errors) == {}


@pytest.mark.parametrize(
    ("variant", "widths", "batch", "window"),
    [
        (Variant(), ODD, 2, 9),
        (Variant(), NARROW, 1, 1),
        pytest.param(Variant(filter=True, mamba=False), NARROW, 2, 100, marks=slow),
        pytest.param(Variant(), NARROW, 1, 131, marks=slow),  # the scan carries its state into a second block
        pytest.param(Variant(), Widths(), 1, 2, marks=slow),
    ],
)
def test_sequence_layers_match(interpreted, variant, widths, batch, window):
    assert too_large(interpreted(fused_checks.sequence_errors, variant, widths, batch, window)) == {}


@slow
def test_the_runner_gives_pytorchs_answers(interpreted, small_checkpoint):
    frames = probe_frames(2)[:, None]
    positions, logits, notes = interpreted(fused_checks.run_fused, small_checkpoint, frames)
    with open_runner(small_checkpoint, RunOptions(window=1, batch=2)) as reference:
        np.testing.assert_array_equal(positions.xy, reference.run(frames).xy)
        np.testing.assert_allclose(positions.confidence, reference.run(frames).confidence, rtol=FP16_ERROR)
        for got, wanted in zip(logits, reference.logits(frames), strict=True):
            np.testing.assert_allclose(got, wanted, atol=FP16_ERROR)
    assert "TRITON_INTERPRET" in notes[-1]


@slow
@pytest.mark.parametrize(("arch", "product"), [(89, "mma.sync"), (90, "wgmma.mma_async")])
def test_compiles_to_tensor_core_code_that_fits_on_chip(compiling, arch, product):
    kernels = compiling(fused_checks.compiled_resources, arch, Variant(filter=True), Widths())
    assert [(stage, shared) for stage, shared, _, _ in kernels if shared > SHARED_BYTES] == []
    assert [(stage, spilled) for stage, _, spilled, _ in kernels if spilled] == []
    for stage, _, _, ptx in kernels:
        if stage.startswith("conv"):  # 16-byte asynchronous loads only
            assert product in ptx and "cp.async.cg" in ptx and "cp.async.ca" not in ptx, stage
    # Its layout is the compiler's choice, and a poor one takes hundreds of shuffles a step.
    assert next(ptx for stage, _, _, ptx in kernels if stage == "gru").count("shfl.sync") <= 6


def test_a_tiling_that_does_not_fit_is_skipped(monkeypatch):
    def alone_ms(launch):
        if launch.arguments["shared"] > SHARED_BYTES:  # as Triton does when it first launches a kernel
            raise OutOfResources(launch.arguments["shared"], SHARED_BYTES, "shared memory")
        return launch.arguments["ms"]

    monkeypatch.setattr(fused_runner, "_alone_ms", alone_ms)
    runner = object.__new__(fused_runner.FusedRunner)
    runner.path = "a.pth"
    large, slower, faster = (
        Launch("conv1_spatial", None, (1,), {"shared": kib << 10, "ms": ms})
        for kib, ms in [(128, 1), (32, 3), (64, 2)]
    )
    assert runner._fastest([large, slower, faster]) is faster
    with pytest.raises(Unavailable, match=r"conv1_spatial kernel for a\.pth does not fit .*shared memory"):
        runner._fastest([large])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_no_gpu_is_unavailable(small_checkpoint):
    with pytest.raises(Unavailable, match="needs an NVIDIA GPU"):
        open_runner(f"fused:{small_checkpoint}")


@slow
def test_other_kernels_and_features_run(interpreted, tmp_path):
    paper = paper_network(widths=NARROW)
    kernels = [(1, 5, 5), (5, 3, 3), (1, 3, 3), (3, 1, 1), (1, 3, 5), (3, 3, 3)]
    convs = tuple(replace(conv, kernel=kernel) for conv, kernel in zip(paper.convs, kernels, strict=True))
    save_checkpoint(seeded(replace(paper, convs=convs, features=1024)), tmp_path / "a.pth")
    frames = probe_frames(2)[None]
    with open_runner(tmp_path / "a.pth", RunOptions(window=2)) as reference:
        wanted = reference.logits(frames)
    for got, head in zip(
        interpreted(fused_checks.run_fused, tmp_path / "a.pth", frames)[1], wanted, strict=True
    ):
        np.testing.assert_allclose(got, head, atol=FP16_ERROR)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"convs": (Conv(4, (1, 3, 3), stride=3), Conv(4, (1, 3, 3)))}, "kernel of conv1"),
        ({"convs": (Conv(4, (1, 3, 3), pool=3), Conv(4, (3, 3, 3), causal=True))}, "kernel of conv2"),
        ({"convs": (Conv(4, (1, 3, 3), pool=2), Conv(4, (1, 3, 3)))}, "pools"),
        ({"bidirectional": False}, "GRU of one direction"),
        ({"features": 48}, "48 features"),
    ],
)
def test_what_the_kernels_lack_is_refused_by_name(tmp_path, change, named):
    save_checkpoint(seeded(replace(paper_network(widths=SMALL), **change)), tmp_path / "a.pth")
    with pytest.raises(BadInput, match=named):
        open_runner(f"fused:{tmp_path / 'a.pth'}")
