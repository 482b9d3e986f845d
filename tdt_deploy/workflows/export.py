"""A checkpoint in; an ONNX file or a TensorRT engine out, once it is known to give the same answers."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tdt_deploy.convert.engine import check_builder
from tdt_deploy.convert.ranges import Ranges, check_ranges, read_ranges
from tdt_deploy.convert.selection import read_recipe, select_windows
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput, CheckFailed, listed
from tdt_deploy.files import PathLike, write_atomic
from tdt_deploy.manifest import Drift, Manifest, write_artifact
from tdt_deploy.model.checkpoint import Checkpoint, load_checkpoint
from tdt_deploy.model.checkpoint_file import checkpoint_path
from tdt_deploy.outputs import check_artifact, check_file_name, check_folder
from tdt_deploy.runners.open import kind_of, open_graph_file, require_runtime
from tdt_deploy.runtimes import DEFAULT_RUNTIME, RUNTIMES, Runtime
from tdt_deploy.spec import SIMULATED, Progress, Representation, frame_dtype, frame_shape, no_progress
from tdt_deploy.workflows import serving
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.calibrate import calibrate_on
from tdt_deploy.workflows.export_check import Reference, Sample, frames_to_check
from tdt_deploy.workflows.export_options import ExportOptions, manifest_for, read_options

CalibrationInput = Data | Path | np.ndarray | None
"""What to calibrate on: recordings, the path of a ranges file, or frames."""

_CHECK_CALL_FRAMES = 400  # a larger batch is checked in a graph with fewer windows, and so in less memory


@dataclass(frozen=True)
class Exported:
    paths: tuple[Path, ...]
    manifest: Manifest
    notes: tuple[str, ...]


def export(
    checkpoint: PathLike,
    output: PathLike | None = None,
    *,
    calib: PathLike | Data | np.ndarray | None = None,
    recipe: PathLike | None = None,
    triton_repository: PathLike | None = None,
    progress: Progress = no_progress,
    **options: Any,
) -> Exported:
    """Export `checkpoint` to `output`, which ends in `.onnx` or `.engine`.

    `calib` is recordings, a ranges file, or frames (N, C, 60, 80). `options` are the fields of
    `ExportOptions`, such as `precision="int8"`, and they override `recipe`.
    """
    chosen = read_options(recipe, options)
    runtime, as_plan = _target(output, triton_repository, chosen)
    chosen = replace(chosen, runtime=runtime.name)
    source = _calibration_source(calib, chosen)
    if output is not None:
        inputs = source.files() if isinstance(source, Data) else [source] if isinstance(source, Path) else []
        check_artifact(output, [checkpoint_path(checkpoint), recipe, *inputs])
    if triton_repository is not None:
        check_folder(triton_repository)
    loaded = load_checkpoint(checkpoint, chosen)
    manifest = manifest_for(loaded.network.architecture, loaded.origin, chosen)
    if isinstance(source, np.ndarray):
        _check_array(source, manifest.variant.representation)
    builder = check_builder(chosen.gpu_arch) if as_plan else None
    if triton_repository is not None:
        serving.check_servable(manifest, builder.module if builder else None)

    ranges, sample = _ranges_and_sample(loaded, source, chosen, progress)
    converter = Converter(str(loaded.path), loaded.network.weights(), loaded.origin, ranges, progress)
    if triton_repository is not None:  # every form has the same config, so it is known before the slow work
        served = Path(triton_repository, Path(output).stem if output else serving.DEFAULT_NAME)
        config = serving.model_config(converter.graph(manifest), manifest, as_plan)
        serving.check_replaceable(served, config)
    check = partial(_check, converter, Reference(loaded, manifest, sample, progress), chosen.max_drift)
    made = converter.make(chosen, builder, check)
    paths = []
    if triton_repository is not None:
        paths.append(serving.write_model(served, config, made.content, made.manifest))
    if output is not None:
        write_artifact(Path(output), made.content, made.manifest)
        paths.insert(0, Path(output))
    return Exported(
        tuple(paths), made.manifest, (*loaded.notes, *made.notes, *_notes(chosen, runtime, source))
    )


def _target(
    output: PathLike | None, repository: PathLike | None, options: ExportOptions
) -> tuple[Runtime, bool]:
    """The runtime that the graph is shaped for, and whether to go on and build a plan."""
    if output is None and repository is None:
        raise BadInput("Name the output with -o, like -o tracker.onnx or -o tracker.engine.")
    named = RUNTIMES[options.runtime] if options.runtime else None
    kind = kind_of(check_file_name(output)) if output else named.runs if named else "graph"
    if kind == "checkpoint":
        raise BadInput(f"The output {output} must end in .onnx or .engine.")
    runtime = named or DEFAULT_RUNTIME[kind]
    if kind == "plan" and runtime.runs != kind:
        raise BadInput(
            f"{output} would be a TensorRT engine, which {runtime.name} cannot run. End its name in .onnx."
        )
    if options.gpu_arch and runtime.runs != "plan":
        raise BadInput("--gpu-arch belongs to a TensorRT engine. End the output's name in .engine.")
    require_runtime(runtime.graph_runtime, f"Checking a graph for {runtime.name}")
    return runtime, kind == "plan"


def _calibration_source(
    calib: PathLike | Data | np.ndarray | None, options: ExportOptions
) -> CalibrationInput:
    calib = options.calib if calib is None else calib
    if calib is None and options.precision == "int8":
        raise BadInput(
            "int8 needs calibration. Add --calib with recordings, or with a ranges file from calibrate."
        )
    if calib is None or isinstance(calib, np.ndarray):
        return calib
    data = as_data(calib)
    if Path(data.path).suffix.lower() == ".json":
        if data != Data(data.path) or options.calib_recipe:
            raise BadInput(
                f"{data.path} holds finished ranges. Give flags like --split to calibrate instead."
            )
        return Path(data.path)
    return replace(data, split=data.split or options.split)


def _check_array(frames: np.ndarray, representation: Representation) -> None:
    dtype, shape = frame_dtype(representation), frame_shape(representation)
    if frames.dtype != dtype or frames.shape[1:] != shape or not len(frames):
        raise BadInput(f"calib is {frames.dtype} {frames.shape}. Give N frames, each {dtype} {shape}.")


def _ranges_and_sample(
    checkpoint: Checkpoint, source: CalibrationInput, options: ExportOptions, progress: Progress
) -> tuple[Ranges | None, Sample]:
    """The ranges for int8, and the frames to check on: real ones with movement, or else simulated eyes."""
    recipe, representation = read_recipe(options.calib_recipe), checkpoint.network.variant.representation
    count = frames_to_check(options.precision, options.live)
    ranges = selection = None
    if isinstance(source, Path):
        ranges = check_ranges(read_ranges(source), source, checkpoint.network.weights(), checkpoint.origin)
    elif source is not None and options.precision == "int8":
        calibrated = calibrate_on(checkpoint, source, recipe, progress)
        ranges, selection = calibrated.ranges, calibrated.selection
        if isinstance(source, Data):
            return ranges, Sample.for_int8(selection, representation, count)
    elif source is not None:
        few = replace(recipe, recordings=min(recipe.recordings, count // recipe.window + 1))
        found = select_windows(
            source.recordings() if isinstance(source, Data) else source, few, representation
        )
        selection = replace(found, held_out=False)
    if selection and selection.check:
        return ranges, Sample.of(selection, count)
    return ranges, Sample.of_eyes(representation, count)


def _check(
    converter: Converter, reference: Reference, max_drift: float, graph: onnx.ModelProto, manifest: Manifest
) -> Drift:
    if reference.overflows_fp16:
        raise CheckFailed(
            f"An activation of {converter.name} reaches {reference.peak:.3g}, too near to fp16's overflow. "
            "Nothing was written. Use --precision fp32 or int8."
        )
    if (batch := max(_CHECK_CALL_FRAMES // manifest.window, 1)) < manifest.batch:
        graph = converter.graph(replace(manifest, batch=batch))
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        write_atomic(path := Path(folder, "graph.onnx"), graph.SerializeToString())
        with open_graph_file(path) as runner:
            drift = reference.drift(reference.positions(runner))
    if drift.mean_px <= max_drift:
        return drift
    advice = "Use a higher precision"
    if drift.from_whole:
        advice = f"It lacks {listed(manifest.dropped)}: leave out --without"
    elif drift.measured_on == SIMULATED and manifest.precision == "int8":
        advice = "Give --calib recordings with blinks and saccades, in place of the ranges file"
    elif manifest.precision == "int8":
        advice = "Run tdt-deploy tune, which finds layers to keep in float"
    raise CheckFailed(
        f"The {manifest.precision} graph of {converter.name} drifts {drift.mean_px:.3f} px from PyTorch on "
        f"{drift.frames} frames of {drift.measured_on}, past --max-drift {max_drift:g}. "
        f"Nothing was written. {advice}, or raise --max-drift."
    )


def _notes(options: ExportOptions, runtime: Runtime, source: CalibrationInput) -> Iterator[str]:
    if options.precision == "fp16" and runtime.device == "cpu":
        yield "On x86 an fp16 graph is half the size, but no faster than fp32. For speed there, use int8."
    if options.precision != "int8" and (
        isinstance(source, Path) or options.calib_recipe or options.float_layers
    ):
        yield f"This graph is {options.precision}. Ranges and their options need --precision int8."
