import pytest

from tdt_deploy import export
from tdt_deploy.architecture import Architecture, Conv, paper_network
from tdt_deploy.measure.profile import by_layer, median_profile, profile_engine
from tdt_deploy.measure.results import LayerTime, Profile
from tdt_deploy.measure.workload import workload
from tdt_deploy.model.checkpoint import load_checkpoint
from tdt_deploy.model.probe import probe_frames
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.runners.open import open_runner
from tdt_deploy.runners.profilers import onnxruntime


def times(nodes_ms, network):
    return [(layer.name, layer.ms) for layer in by_layer(nodes_ms, network)]


def test_nodes_go_to_their_layers_in_the_networks_order():
    network = Architecture(
        (Conv(4, (1, 3, 3)), Conv(4, (3, 3, 3), name="conv1_b"), Conv(4, (1, 1, 1), name="conv10"))
    )
    nodes_ms = {
        "call overhead": 0.5,
        "GRUSequence_12": 1,
        "__myl_Cast [ONNX Layer: layernorm/Mul_1]\x1f[ONNX Layer: gru/Cast_2]\x1f[ONNX Layer: gru/Add_3]": 2,
        "conv10/Relu_4_out0_nchwc": 4,
        "conv1_b_token_7": 8,
        "next_state_conv1_b": 16,
        "conv1_pool": 32,
        "Transpose_token_3": 64,
    }
    wanted = [
        ("conv1", 32),
        ("conv1_b", 24),
        ("conv10", 4),
        ("gru", 3),
        ("other", 64),
        ("call overhead", 0.5),
    ]
    assert times(nodes_ms, network) == wanted


def test_a_layer_has_its_operations():
    [layer] = by_layer({"conv1_spatial": 1}, paper_network())
    assert layer.multiply_adds == 60 * 80 * 2 * 7 * 7 * 32


def test_an_engine_with_no_description_keeps_its_slowest_nodes_names():
    found = times({f"n{ms}": ms for ms in range(1, 19)}, None)
    assert (found[0], found[-2:]) == (("n18", 18), [("n4", 4), ("other", 6)])


def test_one_disturbed_process_moves_nothing():
    profiles = [Profile(call_ms, [LayerTime("gru", ms)]) for call_ms, ms in ((9, 1.0), (1.1, 9), (1.2, 1.1))]
    assert median_profile(profiles) == Profile(1.2, [LayerTime("gru", 1.1)])


def test_onnx_runtimes_own_work_and_its_loops_are_not_counted_twice(tmp_path):
    events = [("r", 2, "Reshape"), ('a"b', 12, "Conv"), *[("step", 5, "Mul")] * 3, ("loop", 99, "Loop")]
    lines = [
        f'{{"dur" :{us},"ts" :1,"name" :"{name}_kernel_time","args" : {{"op_name" : "{kind}"}}}},'
        for name, us, kind in events
    ]
    lines.append('{"dur" :150,"ts" :1,"name" :"model_run","args" : {}},')
    (tmp_path / "profile").write_text("\n".join(lines * 4))

    class Session:
        def end_profiling(self):
            return tmp_path / "profile"

    wanted = {"r": 0, 'a"b': 0.01, "step": 0.009, "call overhead": 0.02}
    assert onnxruntime.node_ms(Session(), lambda: 0.17, 4) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("runtime", "live"),
    [("pytorch", False), ("onnxruntime", False), ("onnxruntime", True), ("openvino", True)],
)
def test_each_profiler_finds_every_layer_that_computes(
    small_checkpoint, tmp_path, monkeypatch, runtime, live
):
    monkeypatch.setattr("tdt_deploy.measure.profile.TURN_S", 0.01)
    engine = small_checkpoint
    if runtime != "pytorch":
        pytest.importorskip(runtime)
        engine, quick = tmp_path / "a.onnx", {"calib": probe_frames(4), "max_drift": 100}
        export(small_checkpoint, engine, window=20 if live else 2, runtime=runtime, live=live, **quick)
    with open_runner(engine, RunOptions(threads=1, window=2 if runtime == "pytorch" else None)) as runner:
        layers = profile_engine(runner, workload(runner, None)).layers
    network = load_checkpoint(small_checkpoint).network.architecture
    assert [layer.name for layer in layers if layer.multiply_adds] == [
        *network.conv_names,
        "gru",
        "mamba",
        "heads",
    ]
    assert sum(layer.multiply_adds or 0 for layer in layers) == network.multiply_adds
