"""Export, quantise, benchmark and run the TDTracker eye tracker."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from tdt_deploy.version import __version__

# Both runtimes report usage over the network unless told otherwise before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

if TYPE_CHECKING:
    from tdt_deploy.dataset import Data
    from tdt_deploy.errors import BadInput, CheckFailed, TdtError, Unavailable
    from tdt_deploy.events.sensor import Sensor
    from tdt_deploy.runners.base import RunOptions
    from tdt_deploy.simulator.recordings import simulate
    from tdt_deploy.tracking.live import LiveTracker
    from tdt_deploy.tracking.tracker import Tracker
    from tdt_deploy.training.loop import train
    from tdt_deploy.training.recipe import load_recipe
    from tdt_deploy.workflows.bench import bench
    from tdt_deploy.workflows.compare import compare
    from tdt_deploy.workflows.compress import compress
    from tdt_deploy.workflows.export import export
    from tdt_deploy.workflows.track import track

__all__ = [
    "BadInput",
    "CheckFailed",
    "Data",
    "LiveTracker",
    "RunOptions",
    "Sensor",
    "TdtError",
    "Tracker",
    "Unavailable",
    "__version__",
    "bench",
    "compare",
    "compress",
    "export",
    "load_recipe",
    "simulate",
    "track",
    "train",
]

_HOMES = {
    "BadInput": "errors",
    "CheckFailed": "errors",
    "Data": "dataset",
    "LiveTracker": "tracking.live",
    "RunOptions": "runners.base",
    "Sensor": "events.sensor",
    "TdtError": "errors",
    "Tracker": "tracking.tracker",
    "Unavailable": "errors",
    "bench": "workflows.bench",
    "compare": "workflows.compare",
    "compress": "workflows.compress",
    "export": "workflows.export",
    "load_recipe": "training.recipe",
    "simulate": "simulator.recordings",
    "track": "workflows.track",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that tracking never pays for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
