"""Every graph that export writes for TensorRT, against what the parsers of 10.3 and later require."""

import functools
import itertools
from dataclasses import replace

import pytest
from graphs import converter_of
from seeded import SMALL, seeded
from tensorrt_rules import violations

from tdt_deploy import BadInput
from tdt_deploy.architecture import paper_network
from tdt_deploy.model.weights import Origin
from tdt_deploy.spec import Variant
from tdt_deploy.workflows.export_options import ExportOptions, manifest_for, read_options

LOOPS = {"GRU", "Scan", "Loop", "If"}
VARIANTS = [
    *(Variant(*blocks) for blocks in itertools.product((False, True), repeat=3)),
    Variant(representation="event_frame"),
    Variant(representation="voxel_grid"),
]
every_precision = pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])


@functools.cache
def converter(variant):
    return converter_of(seeded(replace(paper_network(variant, SMALL), features=64)))


def graph(variant=Variant(), **options):
    return converter(variant).make(ExportOptions(runtime="tensorrt", **options)).graph


def shapes(variant):
    window = 100 if variant.filter else 20
    for convs, scan, gru in itertools.product(("2d", "3d"), ("loop", "log"), ("operator", "unrolled")):
        yield {
            "window": window,
            "batch": 1 if gru == "unrolled" else 2,
            "convs": convs,
            "scan": scan,
            "gru": gru,
        }
    for form, gru in itertools.product(
        ["sliding"] if variant.filter else ["sliding", "carried"], ("operator", "unrolled")
    ):
        yield {"window": window, "live": True, "live_form": form, "lookahead": 2, "gru": gru}


@every_precision
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_no_rule_is_broken(variant, precision):
    for shape in shapes(variant):
        assert violations(graph(variant, precision=precision, **shape)) == [], shape


@every_precision
@pytest.mark.parametrize(
    "shape",
    [
        {"window": 1},
        {"window": 2, "batch": 16, "float_input": True},
        {"window": 201},
        {"window": 9, "float_layers": ("conv1_spatial", "conv2_temporal")},
        {"window": 8, "live": True, "lookahead": 7, "float_input": True},
        {"window": 17, "live": True},
    ],
    ids=str,
)
def test_no_rule_is_broken_at_the_edges(shape, precision):
    assert violations(graph(precision=precision, **shape)) == []


@pytest.mark.parametrize(
    ("variant", "shape", "loops"),
    [
        (Variant(), {"window": 200}, set()),
        (Variant(), {"live": True}, set()),
        (Variant(), {"live": True, "window": 1000, "lookahead": 10}, set()),
        (Variant(filter=True), {}, set()),
        (Variant(filter=True), {"live": True}, set()),
        (Variant(), {"window": 201}, {"GRU"}),
    ],
)
def test_default_forms_have_no_loop_up_to_200_frames(variant, shape, loops):
    assert {node.op_type for node in graph(variant, precision="fp16", **shape).graph.node} & LOOPS == loops


def test_the_jetson_recipe_has_no_loop_and_no_3d_convolution():
    nodes = converter(Variant()).make(read_options("jetson-orin", {})).graph.graph.node
    assert not {node.op_type for node in nodes} & LOOPS
    assert {len(a.ints) for node in nodes for a in node.attribute if a.name == "kernel_shape"} == {2}


@pytest.mark.parametrize(("convs", "most"), [("2d", 4660), ("3d", 13981)])
def test_a_tensor_past_tensorrts_limit_is_refused(convs, most):
    options = ExportOptions(runtime="tensorrt", window=2000, batch=7, convs=convs)
    with pytest.raises(BadInput, match=f"takes {most} of"):
        manifest_for(paper_network(), Origin(""), options)
