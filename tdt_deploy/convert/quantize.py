"""Int8 weights and activation steps that keep the network's answers.

Most input cells are zero, so most cells of a feature map hold one value per channel: its resting value.
Rounding that value puts the same error on nearly every cell, and no pooling averages it out. So each channel
gets its own step, sized so that its resting value is a whole number of steps.

ReLU and average pooling commute with a positive scale, so the steps fold into the weights on either side.
Every activation is then counted in steps, and the graph needs only per-tensor Q/DQ with a scale of 1.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tdt_deploy import spec
from tdt_deploy.architecture import Conv
from tdt_deploy.model.weights import FoldedConv

WEIGHT_LEVELS = 127
_ALIKE_IN_TIME, _ALIKE_IN_SPACE = 0.5, 0.9  # the correlation taken for neighbouring frames and cells
NARROWEST = 1 / 8  # of the widest channel's range: a channel that was quiet in calibration may wake up


@dataclass(frozen=True)
class ConvPlan:
    """The convolutions as the graph runs them. The first reads codes, not code / 15."""

    convs: Sequence[FoldedConv]
    output_step: np.ndarray | None = None  # what one unit of the last output is worth, per channel


def pooled_name(layer: Conv) -> str:
    return f"{layer.name}_pooled"


def float_plan(convs: Sequence[FoldedConv]) -> ConvPlan:
    return ConvPlan([replace(convs[0], weight=convs[0].weight / spec.CODE_SCALE), *convs[1:]])


def int8_plan(
    convs: Sequence[FoldedConv],
    ranges: Mapping[str, Sequence[float]],
    keep_resting: bool,
    signed: bool,
    float_layers: Collection[str] = (),
) -> ConvPlan:
    """TensorRT's activations are signed, so after a ReLU they have half the levels of the CPU runtimes'."""
    levels = 127 if signed else 255
    planned: list[FoldedConv] = []
    step = np.full(convs[0].weight.shape[1], 1 / spec.CODE_SCALE)
    resting = np.zeros_like(step)

    def step_of(tensor: str, resting: np.ndarray) -> np.ndarray:
        limits = np.array(ranges[tensor])
        step = np.maximum(limits, limits.max() * NARROWEST or 1) / levels
        return _fit_resting(step, resting) if keep_resting else step

    for conv in convs:
        name, pooled = conv.layer.name, conv.layer.pool > 1
        next_resting = np.maximum(conv.weight.sum((2, 3, 4), np.float64) @ resting + conv.bias, 0)
        # Averaging narrows the range, so a pool's output has its own, finer steps. TensorRT pools in float.
        next_step = step_of(pooled_name(conv.layer) if pooled else name, next_resting)
        int8_pool = pooled and not signed and name not in float_layers
        own_step = step_of(name, next_resting) if int8_pool else next_step
        weight = conv.weight * (step / own_step[:, None])[..., None, None, None]
        scaled = replace(conv, weight=weight, bias=conv.bias / own_step)
        if name not in float_layers:
            scaled = _round(scaled, signed, resting / step if keep_resting else None)
            scaled = replace(scaled, pool_gain=own_step / next_step if int8_pool else None)
        planned.append(scaled)
        step, resting = next_step, next_resting
    return ConvPlan(planned, step)


def _round(conv: FoldedConv, signed: bool, resting_input: np.ndarray | None) -> FoldedConv:
    """With `resting_input`, the bias makes up for what rounding does to the response to it."""
    scale = _weight_scale(conv.weight, conv.bias, signed)
    units = conv.weight / scale[:, None, None, None, None]
    rounded, bias = units.round(), conv.bias
    if resting_input is not None:
        rounded = _round_evenly(units)
        bias = bias + scale * (
            units.sum((2, 3, 4)) @ resting_input - rounded.sum((2, 3, 4)) @ resting_input.round()
        )
    return FoldedConv(conv.layer, rounded.astype(np.int8), bias, scale)


def _fit_resting(step: np.ndarray, resting: np.ndarray) -> np.ndarray:
    """The next larger step that divides the resting value; just below one step, the resting value itself."""
    count = np.where(resting >= 0.5 * step, np.maximum(np.floor(resting / step), 1), 0)
    return np.where(count > 0, resting / np.maximum(count, 1), step)


def _weight_scale(weight: np.ndarray, bias: np.ndarray, signed: bool) -> np.ndarray:
    largest = abs(weight).max((1, 2, 3, 4))
    if not signed:
        # x86 without VNNI adds the u8×s8 products of neighbouring channels in 16 bits, and saturates. It
        # cannot when each pair of weights sums to 128 or less; rounding may add 2.
        # With an odd count, ONNX Runtime's pairs run on from one tap into the next, so any two may meet.
        pairs = 2 * weight if weight.shape[1] % 2 else weight[:, ::2] + weight[:, 1::2]
        largest = np.maximum(largest, abs(pairs).max((1, 2, 3, 4)) * WEIGHT_LEVELS / 126)
    # The last two terms serve dead channels: their bias must fit an int32, and their scale cannot be zero.
    return np.maximum(largest / WEIGHT_LEVELS, abs(bias) / 2**30 + 1e-12).astype(np.float32)


def _round_evenly(units: np.ndarray) -> np.ndarray:
    """Round each kernel tap by tap, and let the taps still to come make up for the error so far.

    Neighbouring cells mostly hold alike values, so errors that cancel between neighbouring taps cost little.
    With H the covariance of the taps' inputs and U the upper Cholesky factor of its inverse, the best
    correction for an error e at tap i is e · U[i, j] / U[i, i] at each later tap j.
    """
    place = np.indices(units.shape[2:]).reshape(3, -1)
    frames, rows, columns = abs(place[:, :, None] - place[:, None])
    shared = _ALIKE_IN_TIME**frames * _ALIKE_IN_SPACE ** np.hypot(rows, columns)
    factor = np.linalg.cholesky(np.linalg.inv(shared + 1 + 0.02 * np.eye(len(shared)))).T
    exact = units.reshape(*units.shape[:2], -1).clip(-WEIGHT_LEVELS, WEIGHT_LEVELS)
    taps = exact.astype(np.float64)
    for i, row in enumerate(factor):
        # No tap moves by a whole step, so the bound on pairs of weights still holds.
        rounded = taps[..., i].round().clip(np.floor(exact[..., i]), np.ceil(exact[..., i]))
        taps[..., i:] -= (taps[..., i] - rounded)[..., None] * row[i:] / row[i]
    return taps.round().reshape(units.shape)
