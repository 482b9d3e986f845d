"""Find the fastest runtime, precision and graph form that keeps the answers, on this machine and data."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tdt_deploy import manifest as manifests
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.convert.network_graph import DEFAULT_FORMS, network_graph
from tdt_deploy.convert.ranges import Ranges
from tdt_deploy.convert.selection import CalibrationRecipe
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput, CheckFailed, Unavailable
from tdt_deploy.extras import is_installed
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.measure.timing import time_calls
from tdt_deploy.model.checkpoint import Checkpoint, load_checkpoint
from tdt_deploy.outputs import TUNED_RECIPE, check_artifact, check_file_name, check_output
from tdt_deploy.runners.base import Runner, RunOptions
from tdt_deploy.runners.open import kind_of, open_runner
from tdt_deploy.runners.pytorch import PyTorchRunner
from tdt_deploy.spec import ConvForm, GraphRuntime, GruForm, Precision, Progress, ScanForm, no_progress
from tdt_deploy.workflows.build import build_plan
from tdt_deploy.workflows.calibrate import calibrate_on
from tdt_deploy.workflows.export import Exported, export
from tdt_deploy.workflows.export_options import ExportOptions, describe, read_options
from tdt_deploy.workflows.tune_sample import Loss, Sample

_FINALISTS = 4
_RECIPE_HEADER = "# Chosen by tdt-deploy tune. Use it with export --recipe.\n"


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
    frames: int
    labelled: bool


def tune(
    checkpoint: PathLike,
    data: PathLike | Data,
    output: PathLike,
    *,
    max_loss: float = 0.1,
    threads: int | None = None,
    seconds: float = 3.0,
    progress: Progress = no_progress,
    **options: Any,
) -> Tuned:
    """Write the winner to `output`, and its recipe beside it. `options` are export's, such as `window`.

    An `output` that ends in `.onnx` tries the CPU runtimes, one in `.engine` TensorRT, and any other name
    tries all that run here and gains the winner's suffix.
    """
    if not (max_loss >= 0 and 0 < seconds <= 3600):
        raise BadInput("--max-loss must be 0 or more, and --seconds above 0 and at most 3600.")
    data, base, outputs = as_data(data), read_options(None, options), _outputs(check_file_name(output))
    loaded = load_checkpoint(checkpoint, base)
    describe(loaded, base, "onnxruntime")  # refuses a wrong shape before any slow work
    for target in outputs.values():
        check_artifact(target, [loaded.path, *data.files()])
        check_output(target.with_suffix(".toml"), TUNED_RECIPE)

    ranges = calibrate_on(loaded, data, CalibrationRecipe(), progress).ranges
    progress("Running PyTorch", 0, None)
    sample = Sample(data, PyTorchRunner(loaded, RunOptions(base.window, base.batch)))
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        search = _Search(
            loaded, ranges, sample, max_loss, RunOptions(threads=threads), seconds, Path(folder), progress
        )
        trials = search.final(
            [trial for runtime in outputs for trial in search.runtime(replace(base, runtime=runtime))]
        )
    best = trials[0]
    if best.dropped or not best.options.runtime:
        raise CheckFailed(f"No form of {loaded.path} passed: {best.dropped}. Nothing was written.")

    # The sample has judged it already, and export's shorter check must not overrule --max-loss.
    winner = replace(
        best.options, max_drift=max(base.max_drift, round(3 * best.loss.drift_px, 2) if best.loss else 0)
    )
    target = outputs[best.options.runtime]
    settings: dict[str, Any] = vars(winner) | {"calib": data}
    exported = export(checkpoint, target, progress=progress, **settings)
    write_atomic(target.with_suffix(".toml"), _RECIPE_HEADER + winner.to_toml())
    return Tuned(trials, exported, target.with_suffix(".toml"), sample.frames, sample.labelled)


def _outputs(output: Path) -> dict[GraphRuntime, Path]:
    """The runtimes to try, each with the file that it would be written to."""
    kind = kind_of(output)
    found: dict[GraphRuntime, Path] = {}
    if kind != "plan":
        graph = output if kind == "graph" else Path(f"{output}.onnx")
        found = (
            {"onnxruntime": graph, "openvino": graph} if is_installed("openvino") else {"onnxruntime": graph}
        )
    if kind != "graph":
        try:
            check_builder(None)
            found["tensorrt"] = output if kind == "plan" else Path(f"{output}.engine")
        except Unavailable as error:
            if kind == "plan":
                raise Unavailable(
                    f"Tuning {output} needs a GPU and TensorRT on this machine. Run tdt-deploy doctor, "
                    "or tune for the CPU with a name that ends in .onnx."
                ) from error
    return found


@dataclass(frozen=True)
class _Search:
    checkpoint: Checkpoint
    ranges: Ranges
    sample: Sample
    max_loss: float
    run_options: RunOptions
    seconds: float
    folder: Path
    progress: Progress

    def runtime(self, base: ExportOptions) -> Iterator[Trial]:
        """Each precision in the runtime's default form, then every other form of the fastest that passes."""
        assert base.runtime
        base = replace(base, **vars(DEFAULT_FORMS[base.runtime]))
        trials = [
            self._try(replace(base, precision=precision), score=True) for precision in get_args(Precision)
        ]
        if trials[-1].dropped and trials[-1].loss:
            trials += self._blame(trials[-1].options)
        yield from trials
        best = min(trials, key=_rank)
        if not best.dropped:
            for convs, scan, gru in itertools.product(*map(get_args, (ConvForm, ScanForm, GruForm))):
                if (form := replace(best.options, convs=convs, scan=scan, gru=gru)) != best.options:
                    yield self._try(form, score=False)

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
                        calls[index] = partial(runner.run, self.sample.busiest_call)
            for index, latency in time_calls(calls, self.seconds, self.progress).items() if calls else ():
                trials[index] = replace(trials[index], latency_ms=latency.p50, finalist=True)
        return sorted(trials, key=_rank)

    def _blame(self, int8: ExportOptions) -> Iterator[Trial]:
        """Keep more and more layers in float, starting with the one that helps most by itself."""
        names = [block.name for block in self.checkpoint.network.conv_blocks]
        alone = {name: self._try(replace(int8, float_layers=(name,)), score=True) for name in names}
        if passing := [trial for trial in alone.values() if not trial.dropped]:
            yield min(passing, key=_rank)
            return
        drifts = {name: trial.loss.drift_px for name, trial in alone.items() if trial.loss}
        blamed = sorted(drifts, key=drifts.__getitem__)
        for count in range(2, len(blamed)):
            yield (trial := self._try(replace(int8, float_layers=tuple(sorted(blamed[:count]))), score=True))
            if not trial.dropped:
                return

    def _try(self, options: ExportOptions, score: bool) -> Trial:
        self.progress(f"Trying {options.runtime} {options.precision}", 0, None)
        try:
            with self._open(options) as runner:
                trial = self._scored(Trial(options), runner) if score else Trial(options)
                if trial.dropped:
                    return trial
                call = partial(runner.run, self.sample.busiest_call)
                return replace(trial, latency_ms=time_calls({0: call}, self.seconds / 10)[0].p50)
        except (
            BadInput,
            CheckFailed,
            Unavailable,
        ) as error:  # one form that a builder rejects ends no search
            return Trial(options, dropped=str(error))

    def _scored(self, trial: Trial, runner: Runner) -> Trial:
        loss = self.sample.loss(runner)
        if loss.px <= self.max_loss:
            return replace(trial, loss=loss)
        return Trial(trial.options, loss, dropped=f"loses more than {self.max_loss:g} px")

    def _open(self, options: ExportOptions) -> Runner:
        assert options.runtime
        path = self.folder / f"{hash(options):x}{'.engine' if options.runtime == 'tensorrt' else '.onnx'}"
        if not path.exists():
            manifest = describe(self.checkpoint, options, options.runtime)
            graph = network_graph(
                self.checkpoint.network, manifest, self.ranges if options.precision == "int8" else None
            )
            manifests.embed(graph, manifest)
            content = graph.SerializeToString()
            if options.runtime == "tensorrt":
                content, manifest = build_plan(content, manifest, None)
            manifests.write_artifact(path, content, manifest)
        return open_runner(path, self.run_options)


def _rank(trial: Trial) -> tuple[bool, bool, float]:
    return bool(trial.dropped), not trial.finalist, trial.latency_ms or 0
