import numpy as np
import pytest
import torch
from graphs import live_logits, open_graph, reference_logits, stream
from recordings import make_events
from seeded import SMALL, seeded_network

from tdt_deploy import LiveTracker
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.spec import Variant
from tdt_deploy.workflows.self_test import response_error


def remembering_network(variant=Variant()):
    """Slow decays and a strong scan, so that a mistake in old state shows in the logits."""
    network = seeded_network(variant, SMALL)
    with torch.no_grad():
        network.gru.bias_hh_l0[SMALL.gru : 2 * SMALL.gru] += 3
        if network.mamba:
            network.mamba.mixer.x_proj.weight *= 10
            network.mamba.mixer.A_log -= 2
    return network


@pytest.mark.parametrize("form", ["carried", "sliding"])
@pytest.mark.parametrize(
    ("variant", "runtime", "options"),
    [
        (Variant(), "onnxruntime", {"lookahead": 0}),
        (Variant(), "openvino", {"lookahead": 3}),
        (Variant(), "tensorrt", {"lookahead": 5, "gru": "unrolled"}),
        (Variant(mamba=False), "onnxruntime", {"lookahead": 1}),
        (Variant(temporal=False, representation="voxel_grid"), "onnxruntime", {"lookahead": 2}),
    ],
)
def test_step_matches_its_reference_from_the_first_tick(tmp_path, form, variant, runtime, options):
    network, frames = remembering_network(variant), probe_frames(45, variant.representation)
    with open_graph(tmp_path, network, runtime, live=True, live_form=form, window=24, **options) as runner:
        got = stream(runner, frames)[options["lookahead"] :]
    np.testing.assert_allclose(got, live_logits(form, network, frames, 24, options["lookahead"]), atol=1e-4)


@pytest.mark.parametrize(("form", "ticks"), [("sliding", 24), ("carried", 13)])
def test_a_new_stream_answers_as_the_network_does_over_all_of_it(tmp_path, form, ticks):
    network, frames = remembering_network(), probe_frames(ticks)
    with open_graph(tmp_path, network, live=True, live_form=form, window=24) as runner:
        got = stream(runner, frames)
    for tick in (0, 1, 2, 3, ticks - 1):
        np.testing.assert_allclose(
            got[tick], reference_logits(network, frames[None, : tick + 1])[0, -1], atol=1e-4
        )


def test_a_filter_gets_the_sliding_form(tmp_path):
    network, frames = seeded_network(Variant(filter=True), SMALL), probe_frames(104)
    with open_graph(tmp_path, network, live=True, lookahead=2) as runner:
        assert runner.manifest.live.form == "sliding"
        got = stream(runner, frames)
    assert np.isfinite(got).all()
    np.testing.assert_allclose(got[99], reference_logits(network, frames[None, :100])[0, -3], atol=1e-4)
    np.testing.assert_allclose(got[99:], live_logits("sliding", network, frames, 100, 2), atol=1e-4)


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "tensorrt"])
@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.02), ("int8", 0.35)])
def test_lower_precisions_stay_close(tmp_path, runtime, precision, limit):
    network, frames = seeded_network(widths=SMALL), probe_frames(24)
    with open_graph(tmp_path, network, runtime, live=True, window=20, precision=precision) as runner:
        assert response_error(stream(runner, frames), live_logits("carried", network, frames, 20, 0)) < limit


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_state_is_forgotten_by_reset_and_by_time(tmp_path, runtime):
    with open_graph(tmp_path, remembering_network(), runtime, live=True, window=20) as runner:
        frames = probe_frames(runner.memory_frames)
        first = stream(runner, frames)
        stream(runner, probe_frames(31, seed=1))
        later = stream(runner, frames)
        runner.reset()
        np.testing.assert_array_equal(stream(runner, frames), first)
    assert abs(later[0] - first[0]).max() > 1e-2
    np.testing.assert_allclose(later[-1], first[-1], atol=1e-5)


def test_skipping_a_long_silence_changes_no_answer(tmp_path):
    events, found = make_events(8), []
    with open_graph(tmp_path, remembering_network(), live=True, window=20) as runner:
        for tick_by_tick in (False, True):
            tracker = LiveTracker(runner)
            tracker.push(events)
            for t_us in range(80_000, 2_000_000, 10_000) if tick_by_tick else ():
                tracker.advance(t_us)
            later = events.copy()
            later["t"] += 2_000_000
            found.append([(p.x, p.y, p.confidence) for p in tracker.push(later)[-7:]])
            assert (tracker.ticks > 200) == tick_by_tick
    np.testing.assert_allclose(*found, atol=1e-6)
