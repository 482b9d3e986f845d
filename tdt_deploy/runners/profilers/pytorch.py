"""Eager PyTorch, timed from one module's hooks to the next."""

from collections import defaultdict
from contextlib import ExitStack
from time import perf_counter

import torch

from tdt_deploy.model.network import TDTracker
from tdt_deploy.runners.profilers.calls import OVERHEAD, TimedCall, medians


def node_ms(network: TDTracker, call: TimedCall, count: int, on_gpu: bool) -> dict[str, float]:
    calls: list[dict[str, float]] = []
    last = 0.0

    def lap(name: str) -> None:
        nonlocal last
        if on_gpu:
            torch.cuda.synchronize()
        now = perf_counter()
        calls[-1][name] += (now - last) * 1e3
        last = now

    # The frames' scaling and the adaptive pool are no modules: each ends where the next module begins.
    after_pool = network.filter or network.layernorm
    with ExitStack() as hooks:
        hooks.enter_context(network.conv_blocks[0].register_forward_pre_hook(lambda *_: lap("frames")))
        hooks.enter_context(after_pool.register_forward_pre_hook(lambda *_: lap("pool")))
        for name, module in network.named_children():
            hooks.enter_context(module.register_forward_hook(lambda *_, name=name: lap(name)))
        for _ in range(count):
            calls.append(defaultdict(float))
            last = perf_counter()
            call()
            lap(OVERHEAD)
    return medians(calls)
