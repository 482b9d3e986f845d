"""Small random descriptions: every form of each is the same network."""

import copy

import numpy as np
import torch
from graphs import live_logits, make_graph, open_graph, reference_logits, stream
from hypothesis import assume, given
from hypothesis import strategies as st
from tensorrt_rules import violations

from tdt_deploy.architecture import Architecture, Conv, MambaSizes
from tdt_deploy.model.checkpoint import load_checkpoint, save_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.model.seeded import seeded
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


@given(networks(), runtimes, st.sampled_from(["2d", "3d"]), st.sampled_from(["operator", "unrolled"]))
def test_a_window_is_the_network(tmp_path_factory, network, runtime, convs, gru):
    folder, frames = tmp_path_factory.mktemp("any"), probe_frames(14).reshape(2, 7, 2, 60, 80)
    wanted, shape = reference_logits(network, frames), {"window": 7, "batch": 2, "convs": convs, "gru": gru}
    with open_graph(folder, network, runtime, **shape) as runner:
        np.testing.assert_allclose(np.concatenate(runner.logits(frames), -1), wanted, atol=1e-3)
    with open_graph(folder, network, runtime, precision="int8", **shape) as runner:
        assert response_error(np.concatenate(runner.logits(frames), -1), wanted) < 0.7
    assert violations(make_graph(network, "tensorrt", precision="int8", **shape)) == []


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
