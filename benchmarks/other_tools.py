"""Polygraphy's and Olive's own ways to a faster model, with their defaults, for the rows of cpu.py."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch


def polygraphy_folded(graph: Path) -> Path:
    """It has no quantiser for a CPU. This is what it offers for a graph."""
    folded = graph.with_stem("polygraphy")
    tool = Path(sys.executable).with_name("polygraphy")
    command = [sys.executable, tool, "surgeon", "sanitize", graph, "--fold-constants", "-o", folded]
    subprocess.run(command, check=True, capture_output=True)
    return folded


def olive_int8(network: torch.nn.Module, windows: list[np.ndarray], runtime: str, folder: Path) -> Path:
    """The model that its conversion and quantisation for `runtime` make of `network`."""
    os.environ["CI"] = "1"  # elsewhere, Olive sends a heartbeat before it reads its own opt-out
    import olive
    from olive.data.registry import Registry

    Registry.register_dataset("windows")(lambda **_: [({"frames": window[0]}, 0) for window in windows])
    shapes = [list(windows[0].shape)]
    passes = {
        "onnxruntime": [
            {"type": "OnnxConversion"},
            {"type": "OnnxPeepholeOptimizer"},
            {"type": "OnnxStaticQuantization", "data_config": "windows"},
        ],
        "openvino": [
            {"type": "OpenVINOConversion", "input_shapes": shapes},
            {"type": "OpenVINOQuantization", "data_config": "windows"},
        ],
    }
    names = {"input_names": ["frames"], "output_names": ["logits_x", "logits_y"]}
    output = folder / f"olive-{runtime}"
    workflow = {
        "input_model": {
            "type": "PyTorchModel",
            "model_loader": lambda _: network,
            "io_config": names | {"input_shapes": shapes},
        },
        "data_configs": [{"name": "windows", "load_dataset_config": {"type": "windows"}}],
        "passes": {step["type"]: step for step in passes[runtime]},
        "cache_dir": str(output.with_suffix(".cache")),
        "output_dir": str(output),
        "log_severity_level": 3,
    }
    olive.run(workflow)
    [model] = output.rglob("*.xml" if runtime == "openvino" else "*.onnx")
    return model
