"""A network's weights and its fixed linear parts as plain arrays, for the forms that run it faster.

Nothing here needs torch, so neither does writing a graph.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tdt_deploy import spec, storage
from tdt_deploy.architecture import Architecture, Conv

DESCRIPTION_KEY = "tdt_deploy.network"  # in safetensors metadata, or beside `state_dict`
_FORMAT = 1


@dataclass(frozen=True)
class Description:
    """What our checkpoints say of themselves."""

    network: Architecture
    format: int = _FORMAT


def read_description(text: str, path: Path) -> Architecture:
    return storage.from_json(text, Description, _FORMAT, f"The network's description in {path}").network


@dataclass(frozen=True)
class Origin:
    """Where a network's weights came from."""

    sha256: str  # of the checkpoint's file
    weights: str | None = None  # which of its sets, if not the first
    dropped: tuple[str, ...] = ()  # what it holds and the network does not


@dataclass(frozen=True)
class FoldedConv:
    """A convolution with its batch norm folded in. ReLU follows, then the layer's pool."""

    layer: Conv
    weight: np.ndarray  # (out, in, time, height, width)
    bias: np.ndarray
    scale: np.ndarray | None = None  # set if `weight` is int8: the real one is it times this, per output
    pool_gain: np.ndarray | None = None  # set if the pool runs in int8: output steps per input step


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    tensors: Mapping[str, np.ndarray]  # the state_dict of `network.TDTracker`

    def __getitem__(self, key: str) -> np.ndarray:
        return self.tensors[key]

    def convs(self) -> list[FoldedConv]:
        folded = []
        for layer in self.architecture.convs:
            scale, shift, mean, variance = (
                self[f"{layer.name}.1.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
            )
            gain = scale / np.sqrt(variance + np.float32(spec.NORM_EPS))
            bias = (self.tensors.get(f"{layer.name}.0.bias", 0) - mean) * gain + shift
            folded.append(
                FoldedConv(layer, self[f"{layer.name}.0.weight"] * gain.reshape(-1, 1, 1, 1, 1), bias)
            )
        return folded


def adaptive_pool_matrix(size: int, pooled_size: int) -> np.ndarray:
    """(size, pooled_size): adaptive average pooling along one axis, as a matrix to multiply on the right."""
    cell, out = np.arange(size)[:, None], np.arange(pooled_size)
    covered = (cell >= out * size // pooled_size) & (cell * pooled_size < (out + 1) * size)
    return (covered / covered.sum(0)).astype(np.float32)


def fourier_matrices() -> tuple[np.ndarray, np.ndarray]:
    """The filter's FFT (102, 100) and its inverse (100, 102). A spectrum is 51 real, then 51 imaginary."""
    spectrum = np.fft.rfft(np.eye(spec.FILTER_WINDOW), axis=0, norm="ortho")
    unit = np.eye(len(spectrum))
    inverse = np.fft.irfft(np.hstack([unit, 1j * unit]), spec.FILTER_WINDOW, axis=0, norm="ortho")
    return np.vstack([spectrum.real, spectrum.imag]).astype(np.float32), inverse.astype(np.float32)
