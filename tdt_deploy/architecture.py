"""A network of the TDTracker family, as data. Every form that trains or runs one follows this description.

frames → convolutions → adaptive pool → [frequency filter] → layer norm → GRU → [Mamba] → two heads
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from tdt_deploy import spec
from tdt_deploy.spec import Block, Representation, Variant

Width = Annotated[int, Meta(ge=1, le=4096)]
Extent = Annotated[int, Meta(ge=1, le=31)]
Size = tuple[int, int]  # rows, columns


@dataclass(frozen=True)
class Conv:
    """A convolution with zero padding, then batch norm, ReLU and an average pool.

    `stride` and `pool` each divide the rows and the columns, and drop the remainder.
    """

    width: Width
    kernel: tuple[Extent, Extent, Extent]  # frames, rows, columns
    stride: Extent = 1
    pool: Extent = 1
    causal: bool = False  # its frames end at the present one, and are not centred on it
    bias: bool = False
    name: str = ""  # in checkpoints, graphs and ranges. By default conv1, conv2, …

    @property
    def temporal(self) -> bool:
        return self.kernel[0] > 1

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        """The zeros before and after, in time, rows and columns. A kernel is centred on its stride."""
        spare = (self.kernel[0] - 1, self.kernel[1] - self.stride, self.kernel[2] - self.stride)
        time, rows, columns = ((total // 2, total - total // 2) for total in spare)
        return (spare[0], 0) if self.causal else time, rows, columns


@dataclass(frozen=True)
class MambaSizes:
    inner: Width = 512
    state: Width = 16
    rank: Width = 16
    kernel: Extent = 4


@dataclass(frozen=True)
class Architecture:
    convs: Annotated[tuple[Conv, ...], Meta(min_length=1, max_length=32)]
    features: Annotated[int, Meta(ge=1, le=1 << 16)] = 2048  # the adaptive pool's channels × 4 × 4
    gru: Width = 128
    bidirectional: bool = True
    head: Width = 128
    mamba: MambaSizes | None = None
    filter: bool = False
    representation: Representation = "binary_map"
    # Set in a causal network, which keeps its state for a whole stream and answers this many frames late.
    lookahead: Annotated[int, Meta(ge=0, le=spec.MAX_CAUSAL_LOOKAHEAD)] | None = None

    def __post_init__(self) -> None:
        named = tuple(replace(conv, name=conv.name or f"conv{n}") for n, conv in enumerate(self.convs, 1))
        object.__setattr__(self, "convs", named)
        if len({name for name in self.conv_names if re.fullmatch(r"conv\w+", name, re.ASCII)}) < len(named):
            raise ValueError("each convolution needs a name of its own, like conv1 or conv2_temporal")
        if any(conv.stride > min(conv.kernel[1:]) for conv in named):
            raise ValueError("a stride is larger than its kernel")
        if not min(self.map_sizes[-1]):
            raise ValueError("the strides and pools leave nothing of the frame")
        if self.features % math.prod(spec.FEATURE_MAP):
            raise ValueError(f"{self.features} features are not a whole number of 4×4 maps")
        if self.causal and (self.frames_ahead or self.bidirectional or self.mamba or self.filter):
            raise ValueError("a lookahead needs causal convolutions, a one-way GRU, and no Mamba or filter")

    @property
    def causal(self) -> bool:
        return self.lookahead is not None

    @property
    def conv_names(self) -> list[str]:
        return [conv.name for conv in self.convs]

    @property
    def map_sizes(self) -> list[Size]:
        """Of the frame, and then after each convolution and its pool."""
        sizes = [(spec.GRID_HEIGHT, spec.GRID_WIDTH)]
        for conv in self.convs:
            rows, columns = (size // conv.stride // conv.pool for size in sizes[-1])
            sizes.append((rows, columns))
        return sizes

    def largest_map(self, joined: bool) -> int:
        """The most values that one frame has in a tensor. `joined` lays a kernel's frames side by side."""
        widths = [spec.frame_shape(self.representation)[0], *(conv.width for conv in self.convs)]
        return max(
            max(given * conv.kernel[0] if joined else given, conv.width) * math.prod(size)
            for conv, given, size in zip(self.convs, widths, self.map_sizes, strict=False)
        )

    @property
    def multiply_adds(self) -> int:
        """For one frame, in the convolutions and the matrix products."""
        return sum(self.layer_multiply_adds.values())

    @property
    def layer_multiply_adds(self) -> dict[str, int]:
        """Those of every layer, in order, under the names that begin its nodes' names in a graph."""
        given, counts = spec.frame_shape(self.representation)[0], {}
        for conv, (rows, columns) in zip(self.convs, self.map_sizes, strict=False):
            counts[conv.name] = (
                rows // conv.stride * (columns // conv.stride) * given * math.prod(conv.kernel) * conv.width
            )
            given = conv.width
        width = self.directions * self.gru
        counts["pool"] = 0
        if self.filter:
            counts["filter"] = 0
        counts |= {"layernorm": 0, "gru": 3 * width * (self.features + self.gru)}
        if self.mamba:
            counts["mamba"] = self.mamba.inner * (3 * width + 2 * self.mamba.rank + 2 * self.mamba.state)
        return counts | {"heads": self.head * (2 * width + spec.GRID_WIDTH + spec.GRID_HEIGHT)}

    @property
    def stages(self) -> list[int]:
        """For each convolution, how many before it shrink the map."""
        return [len(set(self.map_sizes[: index + 1])) - 1 for index in range(len(self.convs))]

    @property
    def feature_shape(self) -> tuple[int, int, int]:
        return (self.features // math.prod(spec.FEATURE_MAP), *spec.FEATURE_MAP)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def frames_back(self) -> int:
        """How far the convolutions see."""
        return sum(conv.padding[0][0] for conv in self.convs)

    @property
    def frames_ahead(self) -> int:
        return sum(conv.padding[0][1] for conv in self.convs)

    @property
    def variant(self) -> Variant:
        temporal = any(conv.temporal for conv in self.convs)
        return Variant(self.filter, self.mamba is not None, temporal, self.representation)

    def without(self, blocks: Collection[Block]) -> "Architecture":
        """A temporal convolution leaves its pool to the one before it. Strided ones and the first stay."""
        convs: list[Conv] = []
        for conv in self.convs:
            if "temporal" in blocks and conv.temporal and conv.stride == 1 and convs:
                convs[-1] = replace(convs[-1], pool=convs[-1].pool * conv.pool)
            else:
                convs.append(conv)
        mamba = None if "mamba" in blocks else self.mamba
        return replace(self, convs=tuple(convs), mamba=mamba, filter=self.filter and "filter" not in blocks)


@dataclass(frozen=True)
class Widths:
    """The paper's layers at other sizes. The defaults are the paper's."""

    spatial: tuple[Width, Width, Width] = (32, 64, 128)
    temporal: tuple[Width, Width, Width] = (32, 64, 128)
    gru: Width = 128
    head: Width = 128
    mamba_inner: Width = 512
    mamba_state: Width = 16
    mamba_rank: Width = 16
    mamba_kernel: Extent = 4


def paper_network(variant: Variant = Variant(), widths: Widths = Widths()) -> Architecture:
    convs = []
    for stage, (size, pool) in enumerate([(7, 3), (5, 3), (5, 1)]):
        convs += [
            Conv(widths.spatial[stage], (1, size, size), bias=True, name=f"conv{stage + 1}_spatial"),
            Conv(widths.temporal[stage], (3, 3, 3), pool=pool, name=f"conv{stage + 1}_temporal"),
        ]
    whole = Architecture(
        tuple(convs),
        gru=widths.gru,
        head=widths.head,
        mamba=MambaSizes(widths.mamba_inner, widths.mamba_state, widths.mamba_rank, widths.mamba_kernel),
        filter=True,
        representation=variant.representation,
    )
    return whole.without(variant.absent)
