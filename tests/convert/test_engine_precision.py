"""Standard TensorRT's wording, which cannot be had from a real build without a GPU."""

import pytest

from tdt_deploy import CheckFailed
from tdt_deploy.convert.engine_precision import check_precisions, conv_precisions
from tdt_deploy.manifest import Form, Manifest
from tdt_deploy.spec import Variant

NAMES = ["conv1_spatial", "conv2_spatial", "conv3_spatial"]
MANIFEST = Manifest(
    checkpoint_sha256="",
    variant=Variant(temporal=False),
    window=100,
    batch=1,
    precision="int8",
    runtime="tensorrt",
    form=Form("3d", "log", "operator"),
)


def layer(name, kind, datatype):
    tensor = "[ {{ Name: t, Location: Device, Dimensions: [1,32,60,80], Format/Datatype: {} }}]".format
    return (
        f"Name: {name} + relu, LayerType: {kind}, Inputs: {tensor(datatype)}, Outputs: {tensor('Float')}, "
        f"Metadata: [ONNX Layer: {name}]\x1e[ONNX Layer: relu]\n"
    )


@pytest.mark.parametrize(
    ("datatype", "precision"),
    [
        ("Int8", "int8"),
        ("Thirty-two wide channel vectorized row major Int8 format", "int8"),
        ("Channel major FP16 format where channel % 8 == 0", "fp16"),
        ("Row major linear FP32", "fp32"),
        ("BFloat16", "unknown"),
    ],
)
def test_reads_a_convolutions_input_type_and_not_its_reformats(datatype, precision):
    layers = layer("conv1_spatial", "Reformat", "Float") + layer("conv1_spatial", "CaskConvolution", datatype)
    assert conv_precisions(layers, NAMES)["conv1_spatial"] == precision


def test_a_convolution_that_is_not_listed_does_not_pass():
    layers = "".join(layer(f"conv{stage}_spatial", "CaskConvolution", "Int8") for stage in (1, 3))
    with pytest.raises(CheckFailed, match=r"is not int8: conv2_spatial is unknown\."):
        check_precisions(conv_precisions(layers, NAMES), MANIFEST, "a.onnx", "sm89")
