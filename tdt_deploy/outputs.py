"""What may be written where. Each check comes before the work, so that a wrong name costs nothing."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tdt_deploy.errors import BadInput
from tdt_deploy.files import MAX_TEXT_BYTES, PathLike, write_errors

VIDEO_COMMENT = "Drawn by tdt-deploy track"
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that we write."""

    name: str
    suffixes: tuple[str, ...]  # "" allows a name with none, such as $GITHUB_STEP_SUMMARY
    matches: Callable[[Path], bool]  # whether an existing file is one, by its content


def _starts(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL))

    return matches


def has_keys(*keys: str) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        try:
            with path.open("rb") as file:
                return {*keys} <= {*msgspec.json.decode(file.read(MAX_TEXT_BYTES), type=dict)}
        except (ValueError, msgspec.MsgspecError, RecursionError):
            return False

    return matches


def sidecar_path(plan_path: Path) -> Path:
    return plan_path.with_name(plan_path.name + ".json")


def _has_sidecar(plan: Path) -> bool:
    """A plan's bytes have no documented mark."""
    return sidecar_path(plan).is_file() and SIDECAR.matches(sidecar_path(plan))


def _has_video_comment(path: Path) -> bool:
    """A GIF's comment is near its start, and an MP4's near its end."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        file.seek(max(path.stat().st_size - _HEAD_BYTES, 0))
        return VIDEO_COMMENT.encode() in head + file.read()


_JSON = (".json", "")
# An ONNX file opens with its IR version and its producer's name.
GRAPH = OutputKind("an ONNX file from export", (".onnx",), _starts(rb"\x08.\x12\x0atdt-deploy"))
POSTPROCESSING = OutputKind(
    "an ONNX file from postprocess", GRAPH.suffixes, _starts(rb"\x08.\x12.tdt-deploy postprocess")
)
PLAN = OutputKind("a TensorRT plan with its sidecar", (".engine", ".plan", ".trt"), _has_sidecar)
SIDECAR = OutputKind("a plan's sidecar", (".json",), has_keys("checkpoint_sha256", "plan"))
RANGES = OutputKind("a ranges file", (".json",), has_keys("checkpoint_sha256", "limits"))
# A safetensors file opens with its header, whose metadata comes first.
STUDENT = OutputKind(
    "a student from compress", (".safetensors",), _starts(rb'.{8}{"__metadata__":.*"tdt_deploy.teacher"')
)
TUNED_RECIPE = OutputKind("a recipe from tune", (".toml",), _starts(rb"# Chosen by tdt-deploy tune"))
TRACK = OutputKind("a CSV file from track", (".csv", ".txt", ""), _starts(rb"recording,frame,t_us,x,y,"))
# The challenge's truth has the same header, but only ours have four decimals throughout.
SUBMISSION = OutputKind(
    "a submission from track",
    TRACK.suffixes,
    _starts(rb"row_id,x,y\n(\d+(,\d+\.\d{4}){2}\n)+[\d,.]*\s*\Z"),
)
VIDEO = OutputKind("a video from track", (".mp4", ".gif"), _has_video_comment)
ACCURACY = OutputKind("a JSON file from score", _JSON, has_keys("frames", "p10", "mean_px"))
RESULTS = OutputKind("a results file from bench", _JSON, has_keys("environment", "results"))
COMPARISON = OutputKind("a JSON file from compare", _JSON, has_keys("verdict", "findings"))
BENCHMARK_JSON = OutputKind(
    "a --benchmark-json file", _JSON, _starts(rb'\[\s*{\s*"name": "[^\n]* p50",\s*"unit"')
)
REPORT = OutputKind("an HTML report", (".html", ".htm", ""), _starts(rb".*<title>TDTracker benchmark<"))
SUMMARY = OutputKind("a Markdown job summary", (".md", ".markdown", ".txt", ""), _starts(rb"## tdt-deploy "))


def check_output(output: PathLike, kind: OutputKind, inputs: Iterable[PathLike | None] = ()) -> Path:
    """`output`, once it can be written and would replace nothing but an earlier file of its `kind`."""
    path = check_file_name(output)
    with write_errors(path):
        exists = _exists(path)
        if exists and not path.is_file():
            raise BadInput(f"The output {path} exists and is not a plain file. Give a file name.")
        if exists and any(other and os.path.exists(other) and path.samefile(other) for other in inputs):
            raise BadInput(f"The output {path} is also an input. Choose another name.")
        if path.suffix.lower() not in kind.suffixes:
            raise BadInput(f"The output {path} will be {kind.name}, so it must end in {kind.suffixes[0]}.")
        if exists and path.stat().st_size and not kind.matches(path):
            raise BadInput(
                f"The output would replace {path}, which is not {kind.name}. "
                "Choose another name, or move that file away."
            )
        if exists and not os.access(path, os.W_OK):
            raise BadInput(f"Cannot write {path}: it is read-only. Choose another name.")
        if os.path.ismount(path):
            raise BadInput(f"Cannot replace {path} in one step: it is a mounted file. Mount its folder.")
        _try_writing(Path(os.path.realpath(path)).parent)
    return path


def check_outputs(
    kinds: Iterable[tuple[PathLike | None, OutputKind]], inputs: Iterable[PathLike | None]
) -> None:
    """`check_output` for each output that was asked for. They may not replace one another."""
    asked = [(output, kind) for output, kind in kinds if output is not None]
    places = [os.path.realpath(output) for output, _ in asked]
    inputs = list(inputs)
    for (output, kind), place in zip(asked, places, strict=True):
        if places.count(place) > 1:
            raise BadInput(f"Two outputs are both named {output}. Give each its own name.")
        check_output(output, kind, inputs)


def check_artifact(output: PathLike, inputs: Iterable[PathLike | None] = ()) -> Path:
    """`check_output` for an ONNX file, or for a plan and its sidecar."""
    path = check_file_name(output)
    if path.suffix.lower() in PLAN.suffixes:
        check_outputs([(path, PLAN), (sidecar_path(path), SIDECAR)], inputs)
        return path
    return check_output(path, GRAPH, inputs)


def check_file_name(output: PathLike) -> Path:
    """Give it the name as typed: `Path` drops the slash that marks a folder."""
    if os.path.basename(output) in ("", ".", ".."):
        raise BadInput(f"The output '{output}' names a folder. Give a file name.")
    return _not_a_dash(output)


def check_folder(output: PathLike) -> Path:
    """`output`, once it is a folder that can be written in, or can be made one."""
    path = _not_a_dash(output)
    with write_errors(path):
        if _exists(path) and not path.is_dir():
            raise BadInput(f"The output {path} exists and is not a folder. Choose another name.")
        _try_writing(Path(os.path.realpath(path)))
    return path


def _not_a_dash(output: PathLike) -> Path:
    if os.fspath(output) == "-":
        raise BadInput("The output cannot be '-': nothing is written to standard output. Give a name.")
    return Path(output)


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, it raises for a loop of links, or a file where a folder should be."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


def _try_writing(folder: Path) -> None:
    """In `folder` or, if that is still to be made, in the nearest one above it."""
    nearest = next((place for place in (folder, *folder.parents) if _exists(place)), folder)
    tempfile.TemporaryFile(dir=nearest).close()
