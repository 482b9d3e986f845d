"""The options of `export`, which are also the keys of its recipes."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from tdt_deploy import spec, storage
from tdt_deploy.convert.network_graph import DEFAULT_FORMS
from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike
from tdt_deploy.manifest import Form, Manifest, tool_versions
from tdt_deploy.model.checkpoint import Checkpoint
from tdt_deploy.spec import CheckpointOptions, ConvForm, GraphRuntime, GruForm, LiveForm, Precision, ScanForm

MIN_LIVE_WINDOW = 8


@dataclass(frozen=True)
class ExportOptions(CheckpointOptions):
    precision: Precision = "fp32"
    runtime: GraphRuntime | None = None
    window: int = spec.DEFAULT_WINDOW
    batch: int = 1
    live: bool = False
    lookahead: int = 0
    live_form: LiveForm | None = None
    gpu_arch: str | None = None
    calib: str | None = None  # in a recipe, these three paths start from the recipe's folder
    split: str | None = None
    calib_recipe: str | None = None
    max_drift: Annotated[float, Meta(ge=0)] = 0.5
    float_input: bool = False
    float_layers: tuple[str, ...] = ()
    convs: ConvForm | None = None
    scan: ScanForm | None = None
    gru: GruForm | None = None

    def to_toml(self) -> str:
        """As a recipe, without the defaults. JSON's strings, numbers and lists are also TOML's."""
        defaults = asdict(ExportOptions())
        changed = {key: value for key, value in asdict(self).items() if value != defaults[key]}
        return "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in changed.items())


def read_options(recipe: PathLike | None, overrides: Mapping[str, Any]) -> ExportOptions:
    """The recipe's options, except where `overrides` has a value that is not None."""
    table: dict[str, Any] = {}
    if recipe is not None:
        path = storage.find_recipe(recipe, "export")
        table = asdict(storage.read_toml(path, ExportOptions, "recipe"))
        for key in ("calib", "split", "calib_recipe"):
            if table[key] and table[key] not in storage.bundled_recipes("calib"):
                table[key] = str(path.parent / Path(table[key]).expanduser())
    for key, value in overrides.items():
        if value is not None:
            table[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return storage.from_table(table, ExportOptions, "export")


def describe(checkpoint: Checkpoint, options: ExportOptions, runtime: GraphRuntime) -> Manifest:
    """The manifest of the graph that `options` ask for, once they are known to fit together."""
    variant, default = checkpoint.network.variant, DEFAULT_FORMS[runtime]
    spec.check_shape(options.window, options.batch, variant)
    if not options.live and (options.lookahead or options.live_form):
        raise BadInput("--lookahead and --live-form belong to a live step graph. Add --live.")
    names = [block.name for block in checkpoint.network.conv_blocks]
    if unknown := [name for name in options.float_layers if name not in names]:
        raise BadInput(
            f"{checkpoint.path} has no convolution {unknown[0]!r}. {storage.suggest(unknown[0], names)}"
        )
    kept = set(options.float_layers)
    if variant.representation == "voxel_grid":
        kept.add(names[0])  # its input is signed and has no fixed steps
    return Manifest(
        checkpoint_sha256=checkpoint.sha256,
        variant=variant,
        window=options.window,
        batch=options.batch,
        precision=options.precision,
        runtime=runtime,
        form=Form(
            "2d" if options.live else options.convs or default.convs,
            _live_form(options, variant) if options.live else options.scan or default.scan,
            options.gru or default.gru,
        ),
        lookahead=options.lookahead if options.live else None,
        float_layers=tuple(name for name in names if name in kept and options.precision == "int8"),
        versions=tool_versions("torch", "onnx", "openvino" if runtime == "openvino" else "onnxruntime"),
    )


def _live_form(options: ExportOptions, variant: spec.Variant) -> LiveForm:
    if options.batch != 1 or options.convs == "3d" or options.scan:
        raise BadInput("A live step takes one frame of one stream. Leave out --batch, --convs and --scan.")
    if options.window < MIN_LIVE_WINDOW:
        raise BadInput(f"A live step looks back over at least {MIN_LIVE_WINDOW} frames. Raise --window.")
    if not 0 <= options.lookahead < options.window:
        raise BadInput(f"--lookahead must be from 0 to {options.window - 1}, one less than the window.")
    can_carry = not variant.filter and options.window > options.lookahead + spec.RECENT_FRAMES
    if options.live_form == "carried" and not can_carry:
        raise BadInput(
            f"The carried form needs a network with no filter, and a window over {spec.RECENT_FRAMES} "
            "frames longer than the lookahead. Leave out --live-form."
        )
    return options.live_form or ("carried" if can_carry else "sliding")
