"""Find the fastest runtime, precision and graph form that keeps the answers, on this machine and data."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tdt_deploy import defaults
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.convert.selection import CalibrationRecipe
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput, CheckFailed, TdtError, Unavailable
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.manifest import write_artifact
from tdt_deploy.measure.timing import MAX_SECONDS, time_calls
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.outputs import TUNED_RECIPE, check_artifact, check_file_name, check_output
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import has_runtime, kind_of, open_runner
from tdt_deploy.runtimes import RUNTIMES, STYLES
from tdt_deploy.spec import Precision, Progress, no_progress
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.calibrate import calibrate_on
from tdt_deploy.workflows.export import Exported, export
from tdt_deploy.workflows.export_check import Reference, Sample, frames_to_check
from tdt_deploy.workflows.export_options import ExportOptions, forms_to_try, manifest_for, read_options

_FINALISTS = 4
_RECIPE_HEADER = "# Chosen by tdt-deploy tune. Use it with export --recipe.\n"


@dataclass(frozen=True)
class Loss:
    px: float  # the growth of the mean error with labels, and the drift without
    drift_px: float


@dataclass(frozen=True)
class Trial:
    options: ExportOptions
    loss: Loss | None = None
    latency_ms: float | None = None  # None if it was dropped
    dropped: str = ""  # why
    finalist: bool = False  # timed for longer, interleaved with the other finalists


@dataclass(frozen=True)
class Tuned:
    trials: list[Trial]  # the winner first
    exported: Exported
    recipe: Path
    reference: Reference


def tune(
    checkpoint: PathLike,
    data: PathLike | Data,
    output: PathLike,
    *,
    max_loss: float = defaults.TUNE_LOSS_PX,
    threads: int | None = None,
    seconds: float = defaults.TIMING_S,
    progress: Progress = no_progress,
    **options: Any,
) -> Tuned:
    """Write the winner to `output`, and its recipe beside it. `options` are export's, such as `window`.

    An `output` that ends in `.onnx` tries the CPU runtimes, one in `.engine` TensorRT, and any other name
    tries all that run here and gains the winner's suffix.
    """
    if not (max_loss >= 0 and 0 < seconds <= MAX_SECONDS):
        raise BadInput(f"--max-loss must be 0 or more, and --seconds above 0 and at most {MAX_SECONDS}.")
    data, base, outputs = as_data(data), read_options(None, options), _outputs(check_file_name(output))
    how, loaded = RunOptions(threads=threads), load_checkpoint(checkpoint, base)
    manifest = manifest_for(
        loaded.network.architecture, loaded.origin, replace(base, runtime=next(iter(outputs)))
    )
    for target in outputs.values():
        check_artifact(target, [loaded.path, *data.files()])
        check_output(target.with_suffix(".toml"), TUNED_RECIPE)

    calibrated = calibrate_on(loaded, data, CalibrationRecipe(), progress)
    count = frames_to_check("int8", base.live)
    sample = Sample.for_int8(calibrated.selection, manifest.variant.representation, count, labelled=True)
    reference = Reference(loaded, replace(manifest, precision="fp16"), sample, progress)
    converter = Converter(str(loaded.path), loaded.network.weights(), loaded.origin, calibrated.ranges)
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        search = _Search(converter, reference, max_loss, how, seconds, Path(folder), progress)
        trials = search.final(
            [trial for runtime in outputs for trial in search.runtime(replace(base, runtime=runtime))]
        )
    best = trials[0]
    if best.dropped or not best.options.runtime:
        raise CheckFailed(f"No form of {loaded.path} passed: {best.dropped}. Nothing was written.")

    target = outputs[best.options.runtime]
    settings: dict[str, Any] = vars(best.options) | {"calib": data}
    exported = export(checkpoint, target, progress=progress, **settings)
    write_atomic(target.with_suffix(".toml"), _RECIPE_HEADER + best.options.to_toml())
    return Tuned(trials, exported, target.with_suffix(".toml"), reference)


def _outputs(output: Path) -> dict[str, Path]:
    """The runtimes to try, each with the file that it would be written to."""
    kind, found = kind_of(output), {}
    for runtime in map(RUNTIMES.__getitem__, STYLES):
        if kind in (runtime.runs, "checkpoint") and has_runtime(runtime):
            if runtime.runs == "plan" and not _has_builder():
                continue
            found[runtime.name] = output if kind == runtime.runs else Path(f"{output}{runtime.suffix}")
    if not found:
        raise Unavailable(
            f"Tuning {output} needs a GPU and TensorRT on this machine. Run tdt-deploy doctor, "
            "or tune for the CPU with a name that ends in .onnx."
        )
    return found


def _has_builder() -> bool:
    try:
        return check_builder(None).local
    except Unavailable:
        return False


@dataclass(frozen=True)
class _Search:
    converter: Converter
    reference: Reference
    max_loss: float
    run_options: RunOptions
    seconds: float
    folder: Path
    progress: Progress

    def runtime(self, base: ExportOptions) -> Iterator[Trial]:
        """Each precision in the runtime's default form, then every other form of the fastest that passes."""
        manifest = manifest_for(self.converter.weights.architecture, self.converter.origin, base)
        default, *others = forms_to_try(manifest, base)
        trials = [
            self._try(replace(base, precision=precision, **vars(default)), score=True)
            for precision in get_args(Precision)
        ]
        if trials[-1].dropped and trials[-1].loss:
            trials += self._with_float_layers(trials[-1].options)
        yield from trials
        best = min(trials, key=_rank)
        if not best.dropped:
            yield from (self._try(replace(best.options, **vars(form)), score=False) for form in others)

    def final(self, trials: list[Trial]) -> list[Trial]:
        """Score the fastest few, time them side by side, and put the winner first."""
        trials = sorted(trials, key=_rank)
        with ExitStack() as stack:
            calls: dict[int, Callable[[], object]] = {}
            for index, trial in enumerate(trials):
                if not trial.dropped and len(calls) < _FINALISTS:
                    runner = stack.enter_context(self._open(trial.options))
                    trials[index] = trial if trial.loss else self._scored(trial, runner)
                    if not trials[index].dropped:
                        calls[index] = self._call(runner)
            for index, latency in time_calls(calls, self.seconds, self.progress).items() if calls else ():
                trials[index] = replace(trials[index], latency_ms=latency.p50, finalist=True)
        return sorted(trials, key=_rank)

    def _with_float_layers(self, int8: ExportOptions) -> Iterator[Trial]:
        """Keep more and more layers in float, starting with the one that helps most by itself."""
        names = self.converter.weights.architecture.conv_names
        alone = {name: self._try(replace(int8, float_layers=(name,)), score=True) for name in names}
        if passing := [trial for trial in alone.values() if not trial.dropped]:
            yield min(passing, key=_rank)
            return
        drifts = {name: trial.loss.drift_px for name, trial in alone.items() if trial.loss}
        worst = sorted(drifts, key=drifts.__getitem__)
        for count in range(2, len(worst)):
            yield (trial := self._try(replace(int8, float_layers=tuple(sorted(worst[:count]))), score=True))
            if not trial.dropped:
                return

    def _try(self, options: ExportOptions, score: bool) -> Trial:
        self.progress(f"Trying {options.runtime} {options.precision}", 0, None)
        if options.precision == "fp16" and self.reference.overflows_fp16:
            return Trial(options, dropped="an activation is too near to overflow")
        try:
            with self._open(options) as runner:
                trial = self._scored(Trial(options), runner) if score else Trial(options)
                if trial.dropped:
                    return trial
                return replace(
                    trial, latency_ms=time_calls({0: self._call(runner)}, self.seconds / 10)[0].p50
                )
        except TdtError as error:  # one form that a builder rejects ends no search
            return Trial(options, dropped=str(error))

    def _scored(self, trial: Trial, runner: Runner) -> Trial:
        xy = self.reference.positions(runner)
        loss = Loss(self.reference.loss_px(xy), self.reference.drift(xy).mean_px)
        if loss.px > self.max_loss:
            return Trial(trial.options, loss, dropped=f"loses more than {self.max_loss:g} px")
        if loss.drift_px > trial.options.max_drift:
            return Trial(trial.options, loss, dropped=f"drifts more than {trial.options.max_drift:g} px")
        return replace(trial, loss=loss)

    def _call(self, runner: Runner) -> Callable[[], object]:
        return partial(runner.run, np.resize(self.reference.sample.frames, runner.signature.frames.shape))

    def _open(self, options: ExportOptions) -> Runner:
        runtime = RUNTIMES[str(options.runtime)]
        path = self.folder / f"{hash(options):x}{runtime.suffix}"
        if not path.exists():
            made = self.converter.make(options, check_builder(None) if runtime.runs == "plan" else None)
            write_artifact(path, made.content, made.manifest)
        return open_runner(path, self.run_options)


def _rank(trial: Trial) -> tuple[bool, bool, float]:
    return bool(trial.dropped), not trial.finalist, trial.latency_ms or 0
