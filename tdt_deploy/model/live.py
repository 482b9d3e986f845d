"""The live forms in plain, slow PyTorch: the references for a step graph."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from tdt_deploy import spec
from tdt_deploy.model.network import TDTracker

Logits = tuple[Tensor, Tensor]
_PIECE_FRAMES = 100


def stream_features(network: TDTracker, frames: Tensor) -> Tensor:
    """(B, T, C, 60, 80) to (B, T, features), a piece at a time, so that memory does not grow with T."""
    back, ahead, pieces = network.architecture.frames_back, network.architecture.frames_ahead, []
    for start in range(0, frames.shape[1], _PIECE_FRAMES):
        context = min(back, start)
        maps = network.convolve(frames[:, start - context : start + _PIECE_FRAMES + ahead])
        pieces.append(network.features(maps[:, context : context + _PIECE_FRAMES]))
    return torch.cat(pieces, 1)


def clip_features(network: TDTracker, clips: Tensor) -> Iterator[Tensor]:
    """(1, T, features) for each of `clips` (N, T, C, 60, 80). Short ones convolve faster in a batch."""
    for batch in clips.split(max(_PIECE_FRAMES // clips.shape[1], 1)):
        yield from stream_features(network, batch).split(1)


def window_features(network: TDTracker, frames: Tensor, window: int) -> Iterator[Tensor]:
    """For each of `frames` (N, C, 60, 80), the features (1, ≤ window, ·) of the window that it ends."""
    ahead, finished = network.architecture.frames_ahead, stream_features(network, frames[None])
    if not ahead:
        yield from (finished[:, max(stop - window, 0) : stop] for stop in range(1, len(frames) + 1))
        return
    # The provisional frames, and those that they see.
    span = min(ahead + network.architecture.frames_back, len(frames))
    first_ends = (stream_features(network, frames[None, :stop]) for stop in range(1, span))
    ends = itertools.chain(first_ends, clip_features(network, frames.unfold(0, span, 1).movedim(-1, 1)))
    for stop, end in enumerate(ends, start=1):
        newest = end[:, -ahead:]
        yield torch.cat([finished[:, max(stop - window, 0) : stop - newest.shape[1]], newest], 1)


def sliding_logits(network: TDTracker, frames: Tensor, window: int, lookahead: int) -> Iterator[Logits]:
    """The answer of each tick from `lookahead` on or, with a filter, from the first full window on."""
    for features in window_features(network, frames, window):
        if features.shape[1] > (window - 1 if network.filter else lookahead):
            x, y = network.logits(features)
            yield x[0, -1 - lookahead], y[0, -1 - lookahead]


def carried_logits(network: TDTracker, frames: Tensor, window: int, lookahead: int) -> Iterator[Logits]:
    """As the sliding form, except that two things are kept rather than computed again.

    A frame's forward GRU state is kept once its features are final, and what it brings to Mamba's scan is
    kept once it is no longer recent.
    """
    size, pending = network.gru.hidden_size, network.architecture.frames_ahead + 1
    forward = torch.zeros(1, 0, size)
    selected: list[Tensor] = []
    for tick, features in enumerate(window_features(network, frames, window)):
        ahead, *behind = network.gru(network.layernorm(features))[0].split(size, -1)
        forward = torch.cat([forward[:, : max(tick + 1 - pending, 0)], ahead[:, -pending:]], 1)
        if tick < lookahead:
            continue
        recent = torch.cat([part[:, -lookahead - spec.RECENT_FRAMES :] for part in (forward, *behind)], -1)
        recent = recent[:, : recent.shape[1] - lookahead]
        x = recent[:, -1]
        if network.mamba is not None:
            mixer = network.mamba.mixer
            fresh = spec.RECENT_FRAMES - mixer.conv1d.kernel_size[0] + 1
            new = [part[:, -fresh:] for part in mixer.select(network.mamba.norm(recent))]
            old = [part[:, : max(tick - lookahead + 1 - fresh, 0)] for part in selected or new]
            selected = [torch.cat(parts, 1) for parts in zip(old, new, strict=True)]
            x = x + mixer.scan(*(part[:, lookahead - window :] for part in selected))[:, -1]
        yield network.fc_1(x)[0], network.fc_2(x)[0]


def causal_logits(network: TDTracker, frames: Tensor, window: int, lookahead: int) -> Iterator[Logits]:
    """A causal network needs no window: the whole stream is one."""
    x, y = network.logits(stream_features(network, frames[None]))
    yield from itertools.islice(zip(x[0], y[0], strict=True), len(frames) - lookahead)


LIVE_LOGITS = {"carried": carried_logits, "sliding": sliding_logits, "causal": causal_logits}
