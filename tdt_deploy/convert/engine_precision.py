"""The precision that each convolution really got, read from TensorRT's description of an engine."""

import re
from collections.abc import Iterable

from tdt_deploy.errors import CheckFailed
from tdt_deploy.manifest import Manifest

UNKNOWN = "unknown"
_CONVOLUTION = re.compile(r"LayerType: \w*(conv|correlation|gemm)", re.IGNORECASE)
_DATATYPE = re.compile(r"Datatype: ([^,}]*)")
# Widest first. TensorRT 10 words a type as, say, "Channel major FP16 format where channel % 8 == 0".
_PATTERNS = {"fp32": r"\b(Float|FP32)\b", "fp16": r"\b(Half|FP16)\b", "int8": r"\b(Int8|INT8)\b"}


def conv_precisions(layers: str, names: Iterable[str]) -> dict[str, str]:
    """`layers` has one line per layer. A convolution counts as the wider of its input and its weights."""
    convolutions = [line for line in layers.split("\n") if _CONVOLUTION.search(line)]
    found = {}
    for name in names:
        types = " ".join(
            text
            for line in convolutions
            if f"[ONNX Layer: {name}]" in line
            for text in _DATATYPE.findall(line.partition("Outputs:")[0])[:2]
        )
        found[name] = next((key for key, pattern in _PATTERNS.items() if re.search(pattern, types)), UNKNOWN)
    return found


def count_layers(layers: str) -> int:
    return layers.count("LayerType:")


def check_precisions(found: dict[str, str], manifest: Manifest, source: str, gpu_arch: str) -> None:
    """A builder that lacks a kernel uses a wider type without a word, and the engine is then mislabelled."""
    if manifest.precision == "fp32":
        return
    wrong = [
        f"{name} is {got}"
        for name, got in found.items()
        if got not in (("fp32", "fp16") if name in manifest.float_layers else (manifest.precision,))
    ]
    if wrong:
        raise CheckFailed(
            f"The engine built from {source} for {gpu_arch} is not {manifest.precision}: {', '.join(wrong)}. "
            "Use another precision or TensorRT version."
        )
