"""Limits from a TOML file, held against the results of one run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tdt_deploy import spec, storage
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.measure.environment import VECTOR_EXTENSIONS, Environment
from tdt_deploy.measure.movement import Movement
from tdt_deploy.measure.quality import LONGEST_LAG_FRAMES
from tdt_deploy.measure.results import Check, EngineResult, Results
from tdt_deploy.metrics import Accuracy

_DIAGONAL_PX = math.hypot(spec.GRID_WIDTH, spec.GRID_HEIGHT)
_BY_HARDWARE = ("max_p50_ms", "max_p90_ms", "max_p99_ms", "max_frame_ms", "max_core_share")
_SHARES = (*(f"min_p{k}" for k in range(1, 11)), "min_blink_precision", "min_blink_recall", "min_valid")
_BY_TRUTH = (*_SHARES, "max_mean_px", "max_postprocessed_mean_px", "max_jitter_px", "max_lag_frames")
_BOUNDS = (*_BY_HARDWARE, "min_speedup", *_BY_TRUTH, "max_drift_px")


@dataclass(frozen=True)
class Limit:
    engine: str = "*"
    hardware: str | None = None  # a part of the name of the GPU or CPU that runs the engine
    vector_extensions: tuple[str, ...] | None = None  # the CPU must have exactly these
    reference: str | None = None
    min_speedup: float | None = None
    max_p50_ms: float | None = None
    max_p90_ms: float | None = None
    max_p99_ms: float | None = None
    max_frame_ms: float | None = None
    min_p1: float | None = None
    min_p2: float | None = None
    min_p3: float | None = None
    min_p4: float | None = None
    min_p5: float | None = None
    min_p6: float | None = None
    min_p7: float | None = None
    min_p8: float | None = None
    min_p9: float | None = None
    min_p10: float | None = None
    max_mean_px: float | None = None
    max_drift_px: float | None = None
    max_postprocessed_mean_px: float | None = None
    max_jitter_px: float | None = None
    max_lag_frames: int | None = None
    min_blink_precision: float | None = None
    min_blink_recall: float | None = None
    min_valid: float | None = None
    max_core_share: float | None = None

    def bounds(self) -> dict[str, float]:
        return {key: getattr(self, key) for key in _BOUNDS if getattr(self, key) is not None}


@dataclass(frozen=True)
class Budget:
    limit: tuple[Limit, ...] = ()


def read_budget(path: PathLike, engines: Sequence[str], lacking: Mapping[str, str]) -> Budget:
    """A budget that this run can check in full. A limit that could never fail is refused.

    `lacking` is from `lacking_for`.
    """
    budget = storage.read_toml(path, Budget, "budget")
    if not budget.limit:
        raise BadInput(f"The budget {path} sets no limit. Add a [[limit]] table.")
    for number, limit in enumerate(budget.limit, 1):
        if fault := next(_faults(limit, engines, lacking), None):
            end = "" if fault.endswith((".", "?")) else "."
            raise BadInput(f"Limit {number} of the budget {path} {fault}{end}")
    return budget


def lacking_for(movements: Sequence[Movement] | None, paced: bool) -> dict[str, str]:
    """The keys that a run cannot measure, each with what it would need.

    `movements` are those of its labelled recordings, or None if it has no data.
    """
    eyes = movements or []
    blinks = ("--data whose labels mark a closed eye", any(eye.closed.any() for eye in eyes))
    needs = {
        "max_jitter_px": ("--data in which the eye rests", any(eye.fixation.any() for eye in eyes)),
        "max_lag_frames": ("--data with a saccade", any(eye.saccade.any() for eye in eyes)),
        "min_blink_precision": blinks,
        "min_blink_recall": blinks,
        "max_core_share": ("--paced", paced),
        "max_drift_px": ("--data", movements is not None),
    }
    if not movements:
        needs |= dict.fromkeys(_BY_TRUTH, ("truth to score against. Give --data with labels", False))
    return {key: need for key, (need, given) in needs.items() if not given}


def _faults(limit: Limit, engines: Sequence[str], lacking: Mapping[str, str]) -> Iterator[str]:
    bounds = limit.bounds()
    if not bounds:
        yield "bounds nothing. Add a key such as max_p50_ms or min_speedup"
    for key, value in bounds.items():
        if key in _SHARES and not 0 < value <= 1:
            yield f"has {key} = {value}. Give a share from 0 to 1, and not 0 itself"
        if not 0 <= value < math.inf or (key == "min_speedup" and not value):
            yield f"has {key} = {value}. Give a positive number"
        if key.endswith("_px") and value >= _DIAGONAL_PX:
            yield f"has {key} = {value}, and no distance on the 80×60 grid is longer. Give less"
        if key == "max_lag_frames" and value >= LONGEST_LAG_FRAMES:
            yield f"has {key} = {value}, and no lag past {LONGEST_LAG_FRAMES} is looked for. Give less"
        if key in _BY_HARDWARE and not (limit.hardware or "").strip():
            yield f'has {key} with no hardware. Name the machine that it holds on, like hardware = "RTX 4090"'
        if key in lacking:
            yield f"has {key}, which needs {lacking[key]}"
    for name in set(limit.vector_extensions or ()) - set(VECTOR_EXTENSIONS):
        yield f"has the unknown vector extension {name!r}. {storage.suggest(name, VECTOR_EXTENSIONS)}"
    if (limit.reference is None) != (limit.min_speedup is None):
        yield "has only one of reference and min_speedup. Give both"
    given = ", ".join(engines)
    if limit.reference is not None and sum(_matches(name, limit.reference) for name in engines) != 1:
        yield f"has the reference {limit.reference!r}, which must match exactly one of: {given}"
    if not any(_applies(limit, name) for name in engines):
        yield f"is for the engine {limit.engine!r}, which matches none of: {given}"
    if "max_drift_px" in bounds and not any(_applies(limit, name) for name in engines[1:]):
        yield f"has max_drift_px for {engines[0]}, which drift is measured from. Give its checkpoint first"


def _matches(engine: str, pattern: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in (engine, Path(engine).name))


def _applies(limit: Limit, engine: str) -> bool:
    return _matches(engine, limit.engine) and not (limit.reference and _matches(engine, limit.reference))


def check_budget(budget: Budget, results: Results) -> list[Check]:
    checks = []
    for limit in budget.limit:
        reference = next((r for r in results.results if _matches(r.engine, limit.reference or "")), None)
        for result in (r for r in results.results if _applies(limit, r.engine)):
            skipped = _other_hardware(limit, result, results.environment)
            for key, bound in limit.bounds().items():
                if key == "max_drift_px" and result is results.results[0]:
                    continue  # drift is measured from it
                direction, _, quantity = key.partition("_")
                text = f"{quantity} {'at most' if direction == 'max' else 'at least'} {bound:g}"
                text += f" over {limit.reference}" if quantity == "speedup" else ""
                if skipped:
                    checks.append(Check(result.engine, text, skipped, None))
                    continue
                value = _measured(quantity, result, reference)
                met = value is not None and (value <= bound if direction == "max" else value >= bound)
                checks.append(
                    Check(result.engine, text, "not measured" if value is None else f"{value:.4g}", met)
                )
    return checks


def _other_hardware(limit: Limit, result: EngineResult, environment: Environment) -> str | None:
    gpu = environment.gpu.name if environment.gpu else ""
    name = gpu if result.device == "cuda" else environment.cpu
    # A name pasted from a web page may have no-break spaces.
    asked, here = (" ".join(text.lower().split()) for text in (limit.hardware or "", name))
    if asked not in here:
        return f"for {limit.hardware} only"
    wanted = limit.vector_extensions
    if wanted is not None and set(wanted) != set(environment.vector_extensions):
        return "for other vector extensions"
    return None


def _measured(quantity: str, result: EngineResult, reference: EngineResult | None) -> float | None:
    if quantity == "speedup":
        return result.speedup_over(reference) if reference else None
    if quantity in ("frame_ms", "drift_px"):
        return getattr(result, quantity)
    if quantity.endswith("_ms"):
        return getattr(result.latency_ms, quantity.removesuffix("_ms"))
    if quantity == "core_share":
        return result.paced.core_share if result.paced else None
    scores = result.accuracy if quantity in Accuracy.__annotations__ else result.postprocessed
    return getattr(scores, quantity.removeprefix("postprocessed_"), None)
