"""Take a small network through every installed runtime and precision and check the answers, with no torch.

`self_test.safetensors` is a seeded checkpoint, and `self_test.npz` holds frames with PyTorch's logits.
`python benchmarks/self_test_files.py` writes both.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import safetensors

from tdt_deploy.convert.engine import check_builder
from tdt_deploy.convert.ranges import measure_ranges
from tdt_deploy.errors import TdtError
from tdt_deploy.extras import is_installed
from tdt_deploy.manifest import write_artifact
from tdt_deploy.metrics import logit_error
from tdt_deploy.model.weights import DESCRIPTION_KEY, Origin, Weights, read_description
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.gpu import find_gpu
from tdt_deploy.runners.open import has_runtime, open_runner
from tdt_deploy.runtimes import DEFAULT_RUNTIME, RUNTIMES, Runtime
from tdt_deploy.spec import PAPER_GPU_ARCH, Precision, Progress, no_progress
from tdt_deploy.workflows.artifact import Converter
from tdt_deploy.workflows.export_options import ExportOptions

CHECKPOINT = Path(__file__).with_suffix(".safetensors")
ANSWERS = Path(__file__).with_suffix(".npz")
# Of `response_error`. Random weights round far worse than trained ones. A broken engine scores 1 or more.
LIMITS = {"fp32": 0.005, "fp16": 0.06, "int8": 0.5}


@dataclass(frozen=True)
class Case:
    runtime: Runtime
    precision: Precision
    live: bool = False


@dataclass(frozen=True)
class Outcome:
    case: Case
    result: Literal["ok", "FAILED", "not run"]
    detail: str


def response_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """`logit_error` of (..., T, bins) less their mean over time. Seeded logits are mostly that constant."""
    constant = wanted.mean(-2, keepdims=True)
    return logit_error([got - constant], [wanted - constant])


def self_test(progress: Progress = no_progress) -> list[Outcome]:
    with safetensors.safe_open(CHECKPOINT, "np") as file, np.load(ANSWERS) as stored:
        network = read_description(file.metadata()[DESCRIPTION_KEY], CHECKPOINT)
        weights = Weights(
            network, {key: file.get_tensor(key).astype(np.float32) for key in list(file.keys())}
        )
        answers = dict(stored)
    ranges = measure_ranges(weights, Origin(""), [answers["frames"]], "resting")
    converter, cases = Converter("the test network", weights, Origin(""), ranges), list(_cases())
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="tdt-deploy-") as folder:
        for case in cases:
            progress(f"Testing {case.runtime.name} {case.precision}", len(outcomes), len(cases))
            try:
                outcomes.append(_run(case, converter, Path(folder), answers))
            except TdtError as error:
                outcomes.append(Outcome(case, "FAILED", str(error)))
    return outcomes


def _cases() -> Iterator[Case]:
    for runtime in RUNTIMES.values():
        if not has_runtime(runtime):
            continue
        if runtime.style:
            yield from (Case(runtime, precision) for precision in get_args(Precision))
            yield Case(runtime, "int8" if runtime.device == "cpu" else "fp16", live=True)
        elif runtime.provider:
            import onnxruntime

            if runtime.provider in onnxruntime.get_available_providers():
                yield from (Case(runtime, "fp32"), Case(runtime, "fp16"))
        elif is_installed("torch"):
            import torch

            if torch.cuda.is_available():
                yield Case(runtime, "fp16" if runtime.device else "fp32")


def _run(case: Case, converter: Converter, folder: Path, answers: dict[str, np.ndarray]) -> Outcome:
    runtime, frames, path = case.runtime, answers["frames"], CHECKPOINT
    options = RunOptions(len(frames), device=runtime.device or "cuda")
    if runtime.runs != "checkpoint":
        shaped_for = runtime if runtime.style else DEFAULT_RUNTIME["plan"]
        shape = ExportOptions(case.precision, shaped_for.name, len(frames), live=case.live)
        no_gpu = runtime.device == "cuda" and isinstance(find_gpu(), str)
        if no_gpu and not (runtime.runs == "plan" and is_installed("tensorrt_rtx")):
            return Outcome(case, "not run", "there is no GPU")
        builder = check_builder(PAPER_GPU_ARCH if no_gpu else None) if runtime.runs == "plan" else None
        made = converter.make(shape, builder)
        if no_gpu:
            return Outcome(case, "not run", f"built for {PAPER_GPU_ARCH}, but there is no GPU")
        write_artifact(path := folder / f"test{runtime.suffix}", made.content, made.manifest)
    with open_runner(f"{runtime.name}:{path}", options) as runner:
        calls = frames.reshape(-1, *runner.signature.frames.shape)
        got = np.concatenate([np.concatenate(runner.logits(call), -1)[0] for call in calls])
    error, limit = response_error(got, answers["live" if case.live else "window"]), LIMITS[case.precision]
    return Outcome(
        case, "ok" if error <= limit else "FAILED", f"logits off by {error:.2%} (limit {limit:.1%})"
    )
