"""The options of `export`, which are also the keys of its recipes."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from tdt_deploy import defaults, spec, storage
from tdt_deploy.architecture import Architecture
from tdt_deploy.convert.live import recurrent_frames
from tdt_deploy.errors import BadInput, flag
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import Form, Live, Manifest, tool_versions
from tdt_deploy.model.weights import Origin
from tdt_deploy.runtimes import RUNTIMES, STYLES
from tdt_deploy.spec import CheckpointOptions, ConvForm, GruForm, LiveForm, Precision, ScanForm

MIN_LIVE_WINDOW = 8
_CAUSAL_MEMORY_FRAMES = 300


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    precision: Precision = "fp32"
    runtime: str | None = None
    window: int = spec.DEFAULT_WINDOW
    batch: int = 1
    live: bool = False
    lookahead: int | None = None  # 0, or that of a causal network
    live_form: LiveForm | None = None
    gpu_arch: str | None = None
    calib: str | None = None  # in a recipe, these three paths start from the recipe's folder
    split: str | None = None
    calib_recipe: str | None = None
    max_drift: Annotated[float, Meta(ge=0)] = defaults.MAX_DRIFT_PX
    float_input: bool = False
    float_layers: tuple[str, ...] = ()
    convs: ConvForm | None = None
    scan: ScanForm | None = None
    gru: GruForm | None = None

    def __post_init__(self) -> None:
        if self.runtime is not None and self.runtime not in STYLES:
            raise BadInput(
                f"export writes no graph for {self.runtime!r}. {storage.suggest(self.runtime, STYLES)}"
            )

    def to_toml(self) -> str:
        """As a recipe, without the defaults."""
        return msgspec.toml.encode(storage.changed_fields(self)).decode()


def read_options(recipe: PathLike | None, overrides: Mapping[str, Any]) -> ExportOptions:
    """The recipe's options, except where `overrides` has a value that is not None."""
    table: dict[str, Any] = {}
    if recipe is not None:
        path = storage.find_recipe(recipe, "export")
        table = asdict(storage.read_toml(path, ExportOptions, "recipe"))
        for key in ("calib", "split", "calib_recipe"):
            bundled = key == "calib_recipe" and table[key] in storage.bundled_recipes("calib")
            if table[key] and not bundled:
                table[key] = str(path.parent / Path(table[key]).expanduser())
    for key, value in overrides.items():
        if value is not None:
            table[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return storage.from_table(table, ExportOptions, "export")


def manifest_for(network: Architecture, origin: Origin, options: ExportOptions) -> Manifest:
    """The manifest of the graph that `options` ask for, once they are known to fit together."""
    assert options.runtime
    runtime, style, names = RUNTIMES[options.runtime], STYLES[options.runtime], network.conv_names
    spec.check_shape(options.window, options.batch, network.variant)
    if not options.live and (options.lookahead or options.live_form):
        raise BadInput(
            f"Only a live step graph takes {_given(options, 'lookahead', 'live_form')}. Add --live."
        )
    if unknown := [name for name in options.float_layers if name not in names]:
        raise BadInput(f"The network has no convolution {unknown[0]!r}. {storage.suggest(unknown[0], names)}")
    frames = 1 if options.live else options.window * options.batch
    cells = network.largest_map(joined=(options.convs or style.convs) == "2d")
    if style.most_cells and frames * cells > style.most_cells:
        raise BadInput(
            f"{frames} frames a call make a tensor too large for {runtime.name}, which takes "
            f"{style.most_cells // cells} of this network. Lower --batch or --window."
        )
    kept = set(options.float_layers)
    if network.representation == "voxel_grid":
        kept.add(names[0])  # its input is signed and has no fixed steps
    live = _live(options, network) if options.live else None
    return Manifest(
        checkpoint_sha256=origin.sha256,
        weights=origin.weights,
        dropped=origin.dropped,
        variant=network.variant,
        network=network,
        window=options.window,
        batch=options.batch,
        precision=options.precision,
        runtime=runtime.name,
        form=Form(
            "2d" if live else options.convs or style.convs,
            None if live or not network.mamba else options.scan or style.scan,
            options.gru or style.gru(recurrent_frames(live, options.window) if live else options.window),
        ),
        live=live,
        float_input=options.float_input,
        float_layers=tuple(name for name in names if name in kept and options.precision == "int8"),
        versions=tool_versions("torch", "onnx", *runtime.graph_runtime.packages),
    )


def forms_to_try(manifest: Manifest, options: ExportOptions) -> list[Form]:
    """The manifest's form, then the others that keep what `options` name, the most alike first."""
    default = manifest.form
    choices = (
        [default.convs] if options.convs or manifest.live else get_args(ConvForm),
        [default.scan] if options.scan or not default.scan else get_args(ScanForm),
        [default.gru] if options.gru else get_args(GruForm),
    )
    forms = itertools.starmap(Form, itertools.product(*choices))
    return sorted(
        forms, key=lambda form: [a != b for a, b in zip(astuple(form), astuple(default), strict=True)][::-1]
    )


def _given(options: ExportOptions, *names: str) -> str:
    """Advice names only the flags that were set, since `tune` lacks some of export's."""
    return " and ".join(flag(name) for name in names if name in storage.changed_fields(options))


def _live(options: ExportOptions, network: Architecture) -> Live:
    if options.batch != 1 or options.convs == "3d" or options.scan:
        given = _given(options, "batch", "convs", "scan")
        raise BadInput(f"A live step takes one frame of one stream. Leave out {given}.")
    if network.lookahead is not None:
        if options.live_form not in (None, "causal") or options.lookahead not in (None, network.lookahead):
            raise BadInput(
                f"This network was trained for the causal form, with a lookahead of {network.lookahead}. "
                f"Leave out {_given(options, 'live_form', 'lookahead')}."
            )
        return Live("causal", network.lookahead, _CAUSAL_MEMORY_FRAMES)
    if options.live_form == "causal":
        raise BadInput("The causal form needs a network from compress --live. Leave out --live-form.")
    lookahead = options.lookahead or 0
    if options.window < (least := max(MIN_LIVE_WINDOW, network.frames_ahead + 2)):
        raise BadInput(f"A live step looks back over at least {least} frames. Raise --window.")
    if not 0 <= lookahead < options.window:
        raise BadInput(f"--lookahead must be from 0 to {options.window - 1}, one less than the window.")
    recent = max(network.frames_ahead + 2, network.mamba.kernel if network.mamba else 0)
    can_carry = not network.filter and recent <= spec.RECENT_FRAMES < options.window - lookahead
    if options.live_form == "carried" and not can_carry:
        raise BadInput(
            f"The carried form needs a network with no filter, and a window over {spec.RECENT_FRAMES} "
            "frames longer than the lookahead. Leave out --live-form."
        )
    form = options.live_form or ("carried" if can_carry else "sliding")
    windows = 2 if form == "carried" else 1  # Mamba keeps GRU states that each saw a window of their own
    return Live(form, lookahead, windows * options.window + network.frames_back + network.frames_ahead)
