import os
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import settings

from tdt_deploy.cli import main

SHARED = Path(os.environ.get("TDT_SHARED", Path(__file__).parents[2] / "shared"))

# Parallel workers each keep to their own cores, since the runtimes' threads spin while they wait.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) % workers :: workers] or cores)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Real recordings and reference outputs, which have no licence to ship with the project."""
    if not (SHARED / "golden").is_dir():
        reason = "needs the 3ET+ samples and reference outputs in ../shared (or $TDT_SHARED)"
        (pytest.fail if os.environ.get("TDT_REQUIRE_SHARED") else pytest.skip)(reason)
    return SHARED


@pytest.fixture(scope="session")
def golden(shared):
    return shared / "golden"


@pytest.fixture(scope="session")
def event_data(shared):
    return shared / "data" / "3et_plus" / "event_data"


@pytest.fixture(scope="session")
def golden_frames(golden):
    return np.load(golden / "frames_5_2.npz")["frames"]


@pytest.fixture(scope="session")
def golden_outputs(golden):
    return np.load(golden / "outputs_5_2.npz")


@pytest.fixture(scope="session")
def filter_checkpoint(golden, tmp_path_factory):
    """The reference checkpoint with a filter that is not the identity: the paper's full variant."""
    import torch

    weight = torch.from_numpy(np.load(golden / "filter.npy"))
    state = torch.load(golden / "checkpoint.pth", weights_only=True)
    path = tmp_path_factory.mktemp("filter") / "filter.pth"
    torch.save(state | {"fft_sptaial_weight_3": weight, "fft_sptaial_3.complex_weight": weight}, path)
    return path


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    """A narrow network with seeded weights: quick to run, and it tracks nothing."""
    from seeded import SMALL, seeded_network

    from tdt_deploy.model.checkpoint import save_checkpoint

    path = tmp_path_factory.mktemp("small") / "small.pth"
    save_checkpoint(seeded_network(widths=SMALL), path)
    return path


@pytest.fixture
def brief(monkeypatch):
    """Fewer checked frames and timed calls, for a test that judges neither export's drift nor a time."""
    for name, frames in (("_INT8_FRAMES", 200), ("_LIVE_FRAMES", 200), ("_FLOAT_FRAMES", 100)):
        monkeypatch.setattr(f"tdt_deploy.workflows.export_check.{name}", frames)
    monkeypatch.setattr("tdt_deploy.measure.session.FEWEST_CALLS", 1)


@pytest.fixture(scope="session")
def cli():
    """Run the command line in this process, and check its exit code. A traceback fails the test."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
