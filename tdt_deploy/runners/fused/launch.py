"""A kernel with all of its arguments, and the padded arrays that the kernels read."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

MIN_BLOCK = 16  # the smallest side of a tensor-core product


@dataclass(frozen=True)
class Launch:
    """Writes its outputs and nothing else, so it may be run again, alone, to time it."""

    stage: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, with Triton's own `num_warps` and `num_stages`

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments)


def launch(stage: str, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> Launch:
    arguments["enable_fp_fusion"] = True  # not the default from Triton 3.10
    return Launch(stage, kernel, grid, arguments)


def block_size(size: int) -> int:
    """Triton's blocks are powers of two. Layers are widened to one with zeros, which change no answer."""
    return max(MIN_BLOCK, next_power_of_2(size))


def padded(values: Tensor, *shape: int) -> Tensor:
    """`values` in the leading corner of zeros."""
    result = values.new_zeros(shape)
    result[tuple(slice(size) for size in values.shape)] = values
    return result


def placed(values: Tensor, beside: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Weights as a kernel reads them: contiguous, on the device of `beside`."""
    return values.detach().to(beside.device, dtype).contiguous()
