"""What the GPU suite times: our GPU runners, and the stock PyTorch baselines behind the same interface."""

import numpy as np
import torch

from tdt_deploy import Unavailable, spec
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.decoding import smoothing_matrix
from tdt_deploy.extras import is_installed, require
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.network import frame_values
from tdt_deploy.runners.base import Runner
from tdt_deploy.runners.open import open_runner
from tdt_deploy.runners.signature import LOGITS, POSITIONS, checkpoint_signature
from tdt_deploy.runners.torch_graph import GraphedCall
from tdt_deploy.runtimes import RUNTIMES

FUSED, EAGER, GRAPHED = "fused fp16", "eager fp32", "cuda-graph fp16"
COMPILED = ("reduce-overhead fp16", "max-autotune fp16")
STOCK = (EAGER, GRAPHED, *COMPILED)
_PROVIDERS = {name: runtime.provider for name, runtime in RUNTIMES.items() if runtime.provider}
# The quick ones first, so that the time that they leave goes to those that build or compile.
NAMES = (
    FUSED,
    EAGER,
    GRAPHED,
    "tensorrt fp16",
    "tensorrt int8",
    *(f"{r} fp16" for r in _PROVIDERS),
    *COMPILED,
)


def why_absent(name):
    """Empty if the contender can run here."""
    kind = name.split()[0]
    needs = {"fused": ["triton"]} | dict.fromkeys(["tensorrt", *_PROVIDERS], ("onnxruntime", "scipy"))
    if absent := [module for module in needs.get(kind, []) if not is_installed(module)]:
        return f"not installed: {', '.join(absent)}"
    if kind in _PROVIDERS and _PROVIDERS[kind] not in require("onnxruntime", name).get_available_providers():
        return "not installed: onnxruntime-gpu"
    if kind == "tensorrt":
        try:
            check_builder(None)
        except Unavailable as error:
            return str(error)
    return ""


def open_contender(name, checkpoint, options, calib, folder):
    kind, precision = name.split()
    if name in (FUSED, EAGER):
        return open_runner(f"{'fused' if name == FUSED else 'pytorch'}:{checkpoint}", options)
    if name in STOCK:
        return StockRunner(load_checkpoint(checkpoint), options, kind)
    from tdt_deploy import export  # late, since the other contenders run without its packages

    path = folder / ("model.engine" if kind == "tensorrt" else "model.onnx")
    shape = {"window": options.window, "batch": options.batch}
    # The suite judges the engine's answers itself.
    export(checkpoint, path, precision=precision, runtime="tensorrt", calib=calib, max_drift=np.inf, **shape)
    return open_runner(f"{kind}:{path}", options)


class StockRunner(Runner):
    """The plain network in fp16 and channels-last: captured in a CUDA graph, or in a `torch.compile` mode."""

    runtime = "pytorch"

    def __init__(self, checkpoint, options, mode):
        variant = checkpoint.network.variant
        signature = checkpoint_signature(variant, options.window, options.batch)
        super().__init__(checkpoint.path, signature, options, variant=variant)
        self.precision, self.device = "fp16", options.device
        torch.backends.cudnn.benchmark = True
        dtype = torch.float16 if self.device == "cuda" else torch.float32  # the CPU has no fp16 3-D pool
        network = checkpoint.network.to(self.device, dtype).requires_grad_(False)
        for block in network.conv_blocks:
            block.to(memory_format=torch.channels_last_3d)
        frames = torch.from_numpy(signature.frames.zeros()).to(self.device)

        smoothing = [
            torch.tensor(smoothing_matrix(bins), device=self.device)
            for bins in (spec.GRID_WIDTH, spec.GRID_HEIGHT)
        ]

        def forward(frames):
            logits = network(frame_values(frames).to(dtype))
            xy = torch.stack([head.argmax(-1) for head in logits], -1).float()
            confidence = sum(
                (h.float() @ m).softmax(-1).amax(-1) for h, m in zip(logits, smoothing, strict=True)
            )
            return torch.cat([*(head.float() for head in logits), xy, confidence[..., None]], dim=-1)

        if self.device == "cpu":
            self._call = lambda values: (forward(torch.tensor(values)).numpy(), None)
        elif mode == "cuda-graph":
            self._call = GraphedCall(frames, lambda: forward(frames))
        else:
            self._call = _timed(torch.compile(forward, mode=mode, dynamic=False), frames)

    @torch.no_grad()
    def _execute(self, frames, outputs):
        result, self.device_ms = self._call(frames)
        *parts, confidence = np.split(result, np.cumsum([spec.GRID_WIDTH, spec.GRID_HEIGHT, 2]), axis=-1)
        named = dict(zip(LOGITS + POSITIONS, (*parts, confidence[..., 0]), strict=True))
        return [named[name] for name in outputs]


def _timed(compiled, frames):
    pinned = torch.empty(frames.shape, dtype=frames.dtype, pin_memory=True)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def call(values):
        pinned.numpy()[...] = values
        frames.copy_(pinned, non_blocking=True)
        torch.compiler.cudagraph_mark_step_begin()
        start.record()
        result = compiled(frames)
        end.record()
        return result.cpu().numpy(), start.elapsed_time(end)

    return call
