import contextlib
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tdt_deploy import BadInput, storage
from tdt_deploy.architecture import paper_network
from tdt_deploy.files import sha256
from tdt_deploy.manifest import (
    Calibration,
    Drift,
    Form,
    Live,
    Manifest,
    Plan,
    RecordingId,
    parse_manifest,
    read_plan,
    write_plan,
)
from tdt_deploy.runtimes import STYLES
from tdt_deploy.spec import Variant

numbers = st.floats(0, 1e6)
manifests = st.builds(
    Manifest,
    variant=st.builds(Variant, st.booleans(), st.booleans(), st.booleans()),
    window=st.integers(1, 2000),
    batch=st.integers(1, 64),
    runtime=st.sampled_from(list(STYLES)),
    network=st.sampled_from([None, paper_network()]),
    live=st.none() | st.builds(Live, lookahead=st.integers(0, 99), memory_frames=st.integers(0, 999)),
    calibration=st.none()
    | st.builds(Calibration, st.text(), st.tuples(st.builds(RecordingId)), st.integers(0, 9999)),
    drift=st.none() | st.builds(Drift, numbers, st.integers(0, 9999), st.text(), st.none() | numbers),
    versions=st.dictionaries(st.text(), st.text(), max_size=3),
)
# As the first release wrote it. Every later one must read it whole.
FORMAT_1 = """{"format": 1, "checkpoint_sha256": "ab",
  "variant": {"filter": true, "mamba": true, "temporal": true, "representation": "binary_map"},
  "window": 100, "batch": 1, "precision": "int8", "runtime": "tensorrt",
  "form": {"convs": "2d", "scan": "sliding", "gru": "operator"}, "lookahead": 3,
  "float_layers": ["conv1_spatial"],
  "calibration": {"method": "resting", "recordings": [{"name": "1_1", "fingerprint": "cd"}], "frames": 50},
  "drift": {"mean_px": 0.1, "frames": 200, "measured_on": "eyes", "peak_activation": null},
  "versions": {"a": "1"},
  "plan": {"sha256": "ef", "module": "tensorrt_rtx", "version": "1.7", "gpu_arch": "sm89",
           "conv_precisions": {"conv1_spatial": "fp32"}, "probe_drift_px": null}}"""
EXAMPLE = Manifest(
    checkpoint_sha256="ab",
    variant=Variant(filter=True),
    window=100,
    batch=1,
    precision="int8",
    runtime="tensorrt",
    form=Form("2d", None, "operator"),
    live=Live("sliding", 3, 106),
    float_input=None,
    float_layers=("conv1_spatial",),
    calibration=Calibration("resting", (RecordingId("1_1", "cd"),), 50),
    drift=Drift(0.1, 200, "eyes"),
    versions={"a": "1"},
    plan=Plan("ef", "tensorrt_rtx", "1.7", "sm89", {"conv1_spatial": "fp32"}),
)


def parse(text):
    return parse_manifest(text, "The manifest")


def test_format_1_opens_whole():
    assert parse(FORMAT_1) == EXAMPLE


@given(manifests)
def test_round_trip(manifest):
    assert parse(storage.to_json(manifest)) == manifest


@given(st.integers(0, len(FORMAT_1) - 1), st.text('{}[]",:-019ex', max_size=3))
def test_damage_is_an_error_or_a_manifest_but_never_a_crash(at, noise):
    with contextlib.suppress(BadInput):
        assert isinstance(parse(FORMAT_1[:at] + noise + FORMAT_1[at + 1 :]), Manifest)
    with pytest.raises(BadInput, match="damaged"):
        parse(FORMAT_1[:at])


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(BadInput, match=r"format 3.*Upgrade"):
        parse('{"format": 3}')


def test_a_plan_and_its_sidecar_belong_together(tmp_path):
    manifest = replace(EXAMPLE, plan=replace(EXAMPLE.plan, sha256=sha256(b"plan")))
    write_plan(tmp_path / "a.engine", b"plan", manifest)
    assert read_plan(tmp_path / "a.engine") == (b"plan", manifest)
    (tmp_path / "a.engine").write_bytes(b"other")
    with pytest.raises(BadInput, match="describes another plan"):
        read_plan(tmp_path / "a.engine")
