"""What a reader of a run's figures should know."""

from collections.abc import Iterator

from tdt_deploy.cpus import available_cpus
from tdt_deploy.measure.profile import OTHER
from tdt_deploy.measure.results import EngineResult
from tdt_deploy.measure.session import Schedule
from tdt_deploy.report import headline, tables
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.spec import SLICE_US

_CALLS_FOR_P99 = 100
_PROFILE_SLACK, _MOST_UNNAMED = 0.15, 0.25


def run_notes(results: list[EngineResult], options: RunOptions, schedule: Schedule) -> Iterator[str]:
    named = dict(zip(tables.short_names([result.engine for result in results]), results, strict=True))
    windowed = {name: result for name, result in named.items() if not result.live}
    for name, result in windowed.items():
        if options.window not in (None, result.window) or options.batch not in (None, result.batch):
            yield (
                f"{name} keeps the shape that it was exported with, {result.shape}: --window "
                "and --batch shape checkpoints only."
            )
    yield from dict.fromkeys(note for other in results for note in headline.unlike_calls(results[0], other))
    if not windowed:
        yield "A live engine's call is one tick, from events to a position."
    if (options.threads or 0) > available_cpus():
        yield (
            f"--threads {options.threads} is more than the {available_cpus()} usable cores, which "
            "slows most runtimes."
        )
    for name, result in named.items():
        if result.live and result.latency_ms.p50 > SLICE_US / 1e3:
            yield f"{name}'s tick is longer than a 10 ms slice, so it cannot keep up with a camera here."
        if options.device not in (None, result.device):
            yield f"{name} ran on its runtime's own device, {result.device}: --device moves checkpoints only."
        if result.postprocessed and result.postprocessed.jitter_px is None:
            yield f"{name} has no figure for jitter: it does not follow the eye, or the eye never rests."
        if schedule.profile:
            yield from _profile_notes(name, result)
        yield from headline.unsteady(name, result)
    if few := [name for name, result in named.items() if len(result.latency_ms.samples) < _CALLS_FOR_P99]:
        yield (
            f"With under {_CALLS_FOR_P99} calls ({', '.join(few)}), p99 is close to the slowest call. "
            "Raise --seconds for a firm one."
        )


def _profile_notes(name: str, result: EngineResult) -> Iterator[str]:
    if not (profile := result.profile):
        yield f"{name} has no profile: {result.runtime} gives no time for each kernel here."
        return
    if abs(profile.total_ms / profile.call_ms - 1) > _PROFILE_SLACK:
        yield (
            f"The layers of {name} add up to {profile.total_ms / profile.call_ms:.0%} of its call, so go by "
            "their shares. The profiler changed its speed, or the machine's load changed."
        )
    if any(layer.name == OTHER and layer.ms > _MOST_UNNAMED * profile.total_ms for layer in profile.layers):
        yield f"Many nodes of {name} name no layer. If an older release wrote it, export it again."
