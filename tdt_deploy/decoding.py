"""From the heads' logits to a position and its confidence."""

import functools
from typing import NamedTuple

import numpy as np

_KERNEL, _PADDING = 10, 1


class Positions(NamedTuple):
    xy: np.ndarray  # (B, T, 2) float32, on the 80×60 grid
    confidence: np.ndarray  # (B, T) float32, in (0, 2]


@functools.cache
def smoothing_matrix(bins: int) -> np.ndarray:
    """The padded average pool that comes before the confidence's softmax, to multiply on the right."""
    offset = np.arange(bins)[:, None] - np.arange(-_PADDING, bins + _PADDING - _KERNEL + 1)
    return (((offset >= 0) & (offset < _KERNEL)) / _KERNEL).astype(np.float32)


def decode(logits_x: np.ndarray, logits_y: np.ndarray) -> Positions:
    """Each head's argmax, and the sum of each head's largest smoothed probability."""
    confidence = np.zeros(logits_x.shape[:-1], np.float32)
    for logits in (logits_x, logits_y):
        # Not `@`: that wakes BLAS's threads, which then spin on the cores that the next call needs.
        smooth = np.einsum("...i,ij", logits, smoothing_matrix(logits.shape[-1]))
        confidence += 1 / np.exp(smooth - smooth.max(-1, keepdims=True)).sum(-1)
    return Positions(np.stack([logits_x.argmax(-1), logits_y.argmax(-1)], -1).astype(np.float32), confidence)
