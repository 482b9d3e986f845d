"""The one path from weights to an ONNX file or a TensorRT plan. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx

from tdt_deploy.convert.engine import Builder, FormRejected
from tdt_deploy.convert.network_graph import network_graph
from tdt_deploy.convert.ranges import Ranges
from tdt_deploy.errors import CheckFailed
from tdt_deploy.manifest import Drift, Manifest, embed
from tdt_deploy.model.weights import Origin, Weights
from tdt_deploy.spec import Progress, no_progress
from tdt_deploy.workflows.build import build_plan
from tdt_deploy.workflows.export_options import ExportOptions, forms_to_try, manifest_for

MeasureDrift = Callable[[onnx.ModelProto, Manifest], Drift]
"""Measures a graph, and raises if it is not good enough."""


@dataclass(frozen=True)
class Artifact:
    content: bytes  # the ONNX file or the plan
    graph: onnx.ModelProto
    manifest: Manifest
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Converter:
    name: str  # of the checkpoint, for messages
    weights: Weights
    origin: Origin
    ranges: Ranges | None = None  # int8 needs them
    progress: Progress = no_progress

    def graph(self, manifest: Manifest) -> onnx.ModelProto:
        return network_graph(self.weights, manifest, self.ranges)

    def make(
        self, options: ExportOptions, builder: Builder | None = None, check: MeasureDrift | None = None
    ) -> Artifact:
        """With a `builder`, a plan: of the first form that builds, among those that `options` leave open."""
        manifest = manifest_for(self.weights.architecture, self.origin, options)
        if self.ranges and options.precision == "int8":
            manifest = replace(manifest, calibration=self.ranges.calibration)
        failures: list[tuple[str, FormRejected | CheckFailed]] = []
        for form in forms_to_try(manifest, options):
            graph = self.graph(manifest := replace(manifest, form=form, drift=None))
            if check:
                embed(graph, manifest := replace(manifest, drift=check(graph, manifest)))
            if builder is None:
                return Artifact(graph.SerializeToString(), graph, manifest)
            self.progress(f"Building the engine ({form})", 0, None)
            try:
                plan, built = build_plan(graph, manifest, builder, self.name)
            except (FormRejected, CheckFailed) as error:
                failures.append((str(form), error))
                continue
            notes = (f"Built with {form}, because with {tried}: {error}" for tried, error in failures[:1])
            return Artifact(plan, graph, built, tuple(notes))
        (_, first), *others = failures
        raise type(first)(f"{first} Other forms failed too ({len(others)}).") if others else first
