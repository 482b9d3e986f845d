"""Small random descriptions: every form of each is the same network."""

import copy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from graphs import live_logits, make_graph, open_graph, reference_logits, stream
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from seeded import seeded
from tensorrt_rules import violations

from tdt_deploy.architecture import Architecture, Conv, MambaSizes
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runtimes import STYLES
from tdt_deploy.training.fast import FastForm
from tdt_deploy.workflows.self_test import response_error

runtimes = st.sampled_from(list(STYLES))


@st.composite
def networks(draw):
    convs, shrunk = [], 1
    for _ in range(draw(st.integers(1, 4))):
        stride, pool = (draw(st.integers(1, 3)) for _ in range(2))
        stride, pool = (stride, pool) if shrunk * stride * pool <= 18 else (1, 1)
        shrunk *= stride * pool
        kernel = (draw(st.integers(1, 4)), draw(st.integers(stride, 6)), draw(st.integers(stride, 10)))
        convs.append(
            Conv(draw(st.integers(3, 9)), kernel, stride, pool, draw(st.booleans()), draw(st.booleans()))
        )
    small = st.integers(1, 7)
    architecture = Architecture(
        tuple(convs),
        features=16 * draw(small),
        gru=draw(st.integers(3, 9)),
        bidirectional=draw(st.booleans()),
        head=draw(st.integers(8, 13)),
        mamba=draw(st.none() | st.builds(MambaSizes, small, small, small, small)),
    )
    return seeded(architecture)


@settings(max_examples=15)
@given(networks(), runtimes, st.sampled_from(["2d", "3d"]), st.sampled_from(["operator", "unrolled"]))
def test_a_window_is_the_network(tmp_path_factory, network, runtime, convs, gru):
    folder, frames = tmp_path_factory.mktemp("any"), probe_frames(14).reshape(2, 7, 2, 60, 80)
    wanted, shape = reference_logits(network, frames), {"window": 7, "batch": 2, "convs": convs, "gru": gru}
    with open_graph(folder, network, runtime, **shape) as runner:
        np.testing.assert_allclose(np.concatenate(runner.logits(frames), -1), wanted, atol=1e-3)
    with open_graph(folder, network, runtime, precision="int8", **shape) as runner:
        assert response_error(np.concatenate(runner.logits(frames), -1), wanted) < 0.7
    assert violations(make_graph(network, "tensorrt", precision="int8", **shape)) == []


@settings(max_examples=8)
@given(networks(), runtimes, st.sampled_from(["2d", "3d"]), st.sampled_from([(101, 2), (40, 3)]))
def test_a_window_in_pieces_is_the_whole(tmp_path_factory, network, runtime, convs, size):
    window, batch = size
    frames = probe_frames(window * batch).reshape(batch, window, 2, 60, 80)
    shape = {"window": window, "batch": batch, "convs": convs, "gru": "operator", "scan": "loop"}
    whole = make_graph(network, runtime, **shape)
    with patch.dict(STYLES, {runtime: replace(STYLES[runtime], piece_cells=1)}):
        assert len(make_graph(network, runtime, **shape).graph.node) > len(whole.graph.node)
        with open_graph(tmp_path_factory.mktemp("any"), network, runtime, **shape) as runner:
            logits = np.concatenate(runner.logits(frames), -1)
    np.testing.assert_allclose(logits, reference_logits(network, frames), atol=1e-3)


@settings(max_examples=15)
@given(networks(), runtimes, st.sampled_from(["carried", "sliding"]), st.integers(0, 3))
def test_a_live_step_is_the_network(tmp_path_factory, network, runtime, form, lookahead):
    folder, frames = tmp_path_factory.mktemp("any"), probe_frames(28)
    wanted = live_logits(form, network, frames, 22, lookahead)
    shape = {"live": True, "live_form": form, "window": 22, "lookahead": lookahead}
    with open_graph(folder, network, runtime, **shape) as runner:
        np.testing.assert_allclose(stream(runner, frames)[lookahead:], wanted, atol=1e-3)
    with open_graph(folder, network, runtime, precision="int8", **shape) as runner:
        assert response_error(stream(runner, frames)[lookahead:], wanted) < 0.7
    assert violations(make_graph(network, "tensorrt", precision="fp16", **shape)) == []
    if form == "sliding":  # until the window is full, that is the whole network on all frames so far
        np.testing.assert_allclose(
            wanted[9], reference_logits(network, frames[None, : 10 + lookahead])[0, 9], atol=1e-3
        )


@settings(max_examples=10)
@given(networks(), runtimes, st.sampled_from(["operator", "unrolled"]), st.integers(0, 3))
def test_a_causal_network_is_the_same_as_a_step_and_as_a_window(
    tmp_path_factory, network, runtime, gru, lookahead
):
    convs = tuple(replace(conv, causal=True) for conv in network.architecture.convs)
    network = seeded(
        replace(network.architecture, convs=convs, bidirectional=False, mamba=None, lookahead=lookahead)
    )
    folder, frames = tmp_path_factory.mktemp("any"), probe_frames(24)
    whole = reference_logits(network, frames[None])[0]
    wanted = whole[: len(frames) - lookahead]
    np.testing.assert_allclose(live_logits("causal", network, frames, 8, lookahead), wanted, atol=1e-3)
    with open_graph(folder, network, runtime, live=True, window=8, gru=gru) as runner:
        assert runner.lookahead == lookahead
        np.testing.assert_allclose(stream(runner, frames)[lookahead:], wanted, atol=1e-3)
    with open_graph(folder, network, runtime, window=24, precision="int8", convs="2d") as runner:
        rounded = np.concatenate(runner.logits(frames[None]), -1)[0, : len(wanted)]
    with open_graph(folder, network, runtime, live=True, precision="int8", gru=gru) as runner:
        assert response_error(stream(runner, frames)[lookahead:], rounded) < 0.05
    with open_graph(folder, network, runtime, window=24, gru=gru) as runner:
        np.testing.assert_allclose(np.concatenate(runner.logits(frames[None]), -1)[0], whole, atol=1e-3)
    for live in (False, True):
        assert (
            violations(make_graph(network, "tensorrt", precision="fp16", live=live, window=4, gru=gru)) == []
        )


@settings(max_examples=20)
@given(
    st.integers(2, 7), st.integers(0, 9), st.integers(0, 9), st.sampled_from(["onnxruntime", "openvino"]),
    st.sampled_from(["2d", "3d"]),
)  # fmt: skip
def test_a_regrouped_convolution_is_the_plain_one(tmp_path_factory, stride, taller, wider, runtime, convs):
    first = Conv(8, (1, stride + taller, stride + wider), stride)
    network = seeded(Architecture((first, Conv(4, (1, 3, 3), 3)), features=64, gru=8, head=8))
    folder, frames = tmp_path_factory.mktemp("any"), probe_frames(6).reshape(2, 3, 2, 60, 80)
    shape, found = {"window": 3, "batch": 2, "convs": convs, "precision": "int8"}, []
    for style in (STYLES[runtime], replace(STYLES[runtime], first_conv="plain")):
        with patch.dict(STYLES, {runtime: style}), open_graph(folder, network, runtime, **shape) as runner:
            found.append(np.concatenate(runner.logits(frames), -1))
    assert response_error(*found) < 0.02


@given(networks(), st.sampled_from(["a.pth", "a.safetensors"]))
def test_training_and_checkpoints_follow_the_description(tmp_path_factory, network, name):
    frames, path = probe_frames(10).reshape(2, 5, 2, 60, 80), tmp_path_factory.mktemp("any") / name
    wanted = reference_logits(network, frames)
    np.testing.assert_allclose(
        reference_logits(FastForm(copy.deepcopy(network), torch.float32), frames), wanted, atol=1e-3
    )
    save_checkpoint(network, path)
    loaded = load_checkpoint(path).network
    assert loaded.architecture == network.architecture
    np.testing.assert_array_equal(reference_logits(loaded, frames), wanted)


@given(networks())
def test_the_reach_is_how_far_a_frame_is_felt(network):
    back, ahead = network.architecture.frames_back, network.architecture.frames_ahead
    frames = torch.rand(1, 27, 2, 60, 80, generator=torch.Generator().manual_seed(0), requires_grad=True)
    network.convolve(frames)[0, 13].sum().backward()
    felt = frames.grad[0].flatten(1).any(1).nonzero()
    assume(len(felt))
    assert (felt.min(), felt.max()) == (13 - back, 13 + ahead)
