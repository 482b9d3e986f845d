"""A checkpoint in; an ONNX file or a TensorRT engine out, once it is known to give the same answers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tdt_deploy import manifest as manifests
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.convert.network_graph import network_graph
from tdt_deploy.convert.ranges import Ranges, measure_ranges, read_ranges
from tdt_deploy.convert.selection import read_recipe
from tdt_deploy.dataset import Data, as_data
from tdt_deploy.errors import BadInput, CheckFailed
from tdt_deploy.extras import is_installed, missing
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import Drift, Manifest
from tdt_deploy.model.checkpoint import Checkpoint, load_checkpoint
from tdt_deploy.model.checkpoint_file import checkpoint_path
from tdt_deploy.outputs import check_artifact, check_file_name, check_folder
from tdt_deploy.runners.open import kind_of
from tdt_deploy.spec import GraphRuntime, Progress, Representation, frame_dtype, frame_shape, no_progress
from tdt_deploy.workflows import export_check, serving
from tdt_deploy.workflows.build import build_plan
from tdt_deploy.workflows.calibrate import calibrate_on
from tdt_deploy.workflows.export_options import ExportOptions, describe, read_options

CalibrationInput = Data | Path | np.ndarray | None
"""What to calibrate on: recordings, the path of a ranges file, or frames."""

_SIMULATED = "simulated eyes"
FP16_LIMIT = float(np.finfo(np.float16).max) / 8  # room for bursts larger than any in the check's frames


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
    source = _calibration_source(calib, chosen)
    if output is not None:
        inputs = source.files() if isinstance(source, Data) else [source] if isinstance(source, Path) else []
        check_artifact(output, [checkpoint_path(checkpoint), recipe, *inputs])
    if triton_repository is not None:
        check_folder(triton_repository)
    loaded = load_checkpoint(checkpoint, chosen)
    manifest = describe(loaded, chosen, runtime)
    if isinstance(source, np.ndarray):
        _check_array(source, manifest.variant.representation)
    module = check_builder(chosen.gpu_arch).module if as_plan else None
    if triton_repository is not None:
        serving.check_servable(manifest, module)

    ranges = _ranges(loaded, source, chosen, progress)
    manifest = replace(manifest, calibration=ranges.calibration if ranges else None)
    graph = network_graph(loaded.network, manifest, ranges, chosen.float_input)
    manifests.embed(graph, manifest)
    drift = export_check.measure_drift(
        loaded.network, graph.SerializeToString(), manifest, *_check_frames(loaded, source), progress
    )
    _judge(drift, chosen, loaded.path)
    manifests.embed(graph, manifest := replace(manifest, drift=drift))

    content = graph.SerializeToString()
    if as_plan:
        progress("Building the engine", 0, None)
        content, manifest = build_plan(content, manifest, chosen.gpu_arch, str(loaded.path))
    paths = []
    if triton_repository is not None:
        name = Path(output).stem if output else serving.DEFAULT_NAME
        paths.append(serving.write_model(Path(triton_repository, name), graph, content, manifest))
    if output is not None:
        manifests.write_artifact(Path(output), content, manifest)
        paths.insert(0, Path(output))
    return Exported(tuple(paths), manifest, (*loaded.notes, *_notes(manifest, chosen, source)))


def _target(
    output: PathLike | None, repository: PathLike | None, options: ExportOptions
) -> tuple[GraphRuntime, bool]:
    """The runtime that the graph is shaped for, and whether to go on and build a plan."""
    if output is None and repository is None:
        raise BadInput("Name the output with -o, like -o tracker.onnx or -o tracker.engine.")
    kind = (
        kind_of(check_file_name(output)) if output else "plan" if options.runtime == "tensorrt" else "graph"
    )
    if kind == "checkpoint":
        raise BadInput(f"The output {output} must end in .onnx or .engine.")
    runtime = options.runtime or ("tensorrt" if kind == "plan" else "onnxruntime")
    if kind == "plan" and runtime != "tensorrt":
        raise BadInput(
            f"{output} would be a TensorRT engine, which {runtime} cannot run. End its name in .onnx."
        )
    if options.gpu_arch and runtime != "tensorrt":
        raise BadInput("--gpu-arch belongs to a TensorRT engine. End the output's name in .engine.")
    if runtime == "openvino" and not is_installed("openvino"):
        raise missing("openvino", "Checking a graph for OpenVINO")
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


def _ranges(
    checkpoint: Checkpoint,
    source: CalibrationInput,
    options: ExportOptions,
    progress: Progress,
) -> Ranges | None:
    recipe = read_recipe(options.calib_recipe)
    stored = read_ranges(source, checkpoint) if isinstance(source, Path) else None
    if source is None or options.precision != "int8":
        return None
    if isinstance(source, Path):
        return stored
    if isinstance(source, Data):
        return calibrate_on(checkpoint, source, recipe, progress).ranges
    windows = [source[start : start + recipe.window] for start in range(0, len(source), recipe.window)]
    return measure_ranges(checkpoint, windows, recipe.method, progress=progress)


def _check_frames(checkpoint: Checkpoint, source: CalibrationInput) -> tuple[np.ndarray, str]:
    representation = checkpoint.network.variant.representation
    if isinstance(source, Data):
        return export_check.real_frames(source.recordings(), representation), "the calibration recordings"
    if isinstance(source, np.ndarray):
        return source[: export_check.REAL_FRAMES], "the calibration frames"
    return export_check.simulated_frames(representation), _SIMULATED


def _judge(drift: Drift, options: ExportOptions, path: Path) -> None:
    if drift.peak_activation is not None and not drift.peak_activation <= FP16_LIMIT:
        raise CheckFailed(
            f"An activation of {path} reaches {drift.peak_activation:.3g}, too near to fp16's overflow. "
            "Nothing was written. Use --precision fp32 or int8."
        )
    if not drift.mean_px <= options.max_drift:
        advice = "Use a higher precision"
        if drift.measured_on == _SIMULATED:
            advice = "A model drifts more on eyes unlike its own: give --calib your recordings"
        elif options.precision == "int8":
            advice = "Run tdt-deploy tune, which finds layers to keep in float"
        raise CheckFailed(
            f"The {options.precision} graph of {path} drifts {drift.mean_px:.3f} px from PyTorch on "
            f"{drift.frames} frames of {drift.measured_on}, past --max-drift {options.max_drift:g}. "
            f"Nothing was written. {advice}, or raise --max-drift."
        )


def _notes(manifest: Manifest, options: ExportOptions, source: CalibrationInput) -> Iterator[str]:
    if manifest.precision == "fp16" and manifest.runtime != "tensorrt":
        yield "On a CPU an fp16 graph is half the size, but no faster than fp32. For speed there, use int8."
    if manifest.precision != "int8" and (
        isinstance(source, Path) or options.calib_recipe or options.float_layers
    ):
        yield f"This graph is {manifest.precision}. Ranges and their options need --precision int8."
    elif manifest.precision == "int8" and isinstance(source, Path):
        yield "Drift is larger on simulated eyes than on the model's own data. Measure that with bench."
