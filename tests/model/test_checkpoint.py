import argparse
import collections
import hashlib
import http.cookies
import os
import pathlib
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from seeded import SMALL, seeded_network

from tdt_deploy import BadInput
from tdt_deploy.architecture import Widths, paper_network
from tdt_deploy.model import checkpoint_file
from tdt_deploy.model.checkpoint import load_checkpoint, save_authors_layout, save_checkpoint, stored_tensors
from tdt_deploy.model.network import TDTracker
from tdt_deploy.spec import CheckpointOptions, Variant

FILTER_KEYS = ("fft_sptaial_weight_3", "fft_sptaial_3.complex_weight")


@pytest.fixture(scope="module")
def state():
    return stored_tensors(seeded_network(widths=SMALL))


def load(tmp_path, stored, **options):
    torch.save(stored, tmp_path / "a.pth")
    return load_checkpoint(tmp_path / "a.pth", CheckpointOptions(**options))


def assert_same(network, state):
    torch.testing.assert_close(stored_tensors(network), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model": {f"module.{key}": value for key, value in state.items()}, "optimizer": {}},
        lambda state: {f"_orig_mod.module.{key}": value for key, value in state.items()},
        lambda state: {"model_state_dict": state, "loss": np.float64(0.5), "best": np.arange(3)},
        lambda state: {"run": {"net": state}, "model": "tdtracker", "rng": torch.get_rng_state()},
        lambda state: {
            "state_dict": {f"model.net.{key}": value for key, value in state.items()}
            | {"loss.w": torch.ones(3)},
            "hyper_parameters": {"args": argparse.Namespace(lr=np.float32(1), out=pathlib.Path("runs"))},
            "a dict subclass": http.cookies.SimpleCookie("a=1"),
            "recent": collections.deque([1, 2], 5),
            "callbacks": collections.defaultdict(list, {"a": [1]}),
        },
        lambda state: (
            {f"module.{key}": value for key, value in state.items()} | {"n_averaged": torch.tensor(3)}
        ),
        lambda state: state | {"total_ops": torch.zeros(1), "gru.total_params": torch.zeros(1)},
        lambda state: state | dict.fromkeys(FILTER_KEYS, torch.tensor([1.0, 0.0]).repeat(51, 2048, 1)),
    ],
)
def test_usual_wrappers(tmp_path, state, wrap):
    assert_same(load(tmp_path, wrap(state)).network, state)


def test_safetensors_whatever_its_name(tmp_path, state):
    safetensors.torch.save_file(state, tmp_path / "a.bin")
    loaded = load_checkpoint(tmp_path / "a.bin")
    assert_same(loaded.network, state)
    assert loaded.origin.sha256 == hashlib.sha256((tmp_path / "a.bin").read_bytes()).hexdigest()


def test_cuda_tensors_load_without_a_gpu(tmp_path, state):
    torch.save(state, tmp_path / "cpu.pth")
    with (
        zipfile.ZipFile(tmp_path / "cpu.pth") as source,
        zipfile.ZipFile(tmp_path / "cuda.pth", "w") as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("data.pkl"):
                assert b"X\x03\0\0\0cpu" in content
                content = content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
            target.writestr(name, content)
    assert_same(load_checkpoint(tmp_path / "cuda.pth").network, state)


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize(
    "variant",
    [
        Variant(filter=True, mamba=False),
        Variant(temporal=False),
        Variant(representation="event_frame"),
        Variant(representation="voxel_grid"),
    ],
)
def test_variant_and_widths_come_from_the_file(tmp_path, variant, name):
    widths = Widths(
        (8, 12, 20), (4, 16, 24), gru=10, head=6, mamba_inner=18, mamba_state=3, mamba_rank=5, mamba_kernel=2
    )
    network = seeded_network(variant, widths)
    save_checkpoint(network, tmp_path / name)
    loaded = load_checkpoint(tmp_path / name).network
    assert loaded.variant == variant
    assert_same(loaded, stored_tensors(network))


def test_the_authors_layout_is_the_reference_checkpoints(tmp_path, golden):
    save_authors_layout(load_checkpoint(golden / "checkpoint.pth").network, tmp_path / "a.pth")
    ours, theirs = (
        torch.load(path, weights_only=True) for path in (tmp_path / "a.pth", golden / "checkpoint.pth")
    )
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gru.bias_hh_l0": None}, "lacks gru.bias_hh_l0"),
        ({"mamba.mixer.D": None}, "lacks mamba.mixer.D"),
        ({"attention.weight": torch.ones(2)}, "attention.weight.*--ignore-unknown"),
        ({"fc_2.3.bias": torch.ones(61)}, r"fc_2.3.bias has shape \(61,\)"),
        ({"gru.weight_hh_l0": torch.ones(())}, "has shape"),
        ({"layernorm.bias": torch.full((2048,), torch.nan)}, "layernorm.bias has non-finite"),
        ({"conv1_spatial.1.running_var": -torch.ones(16)}, "running_var has non-finite or impossible"),
        ({"layernorm.bias": torch.ones(2048, dtype=torch.int8)}, "torch.int8"),
        ({FILTER_KEYS[0]: torch.ones(51, 2048, 2), FILTER_KEYS[1]: torch.zeros(51, 2048, 2)}, "they differ"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, state, change, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, {key: value for key, value in (state | change).items() if value is not None})


def test_unknown_tensors_can_be_ignored(tmp_path, state):
    assert_same(load(tmp_path, state | {"extra": torch.ones(1)}, ignore_unknown=True).network, state)


@pytest.mark.parametrize(("block", "part"), [("mamba", "mamba."), ("temporal", "_temporal.")])
def test_a_block_that_never_trained_is_refused_until_dropped(tmp_path, state, block, part):
    initial = {
        key: value
        for key, value in stored_tensors(TDTracker(paper_network(widths=SMALL))).items()
        if part in key
    }
    with pytest.raises(BadInput, match=f"never.*--without {block}"):
        load(tmp_path, state | initial)
    assert not getattr(load(tmp_path, state | initial, without=[block]).network.variant, block)


def test_only_the_published_file_loads_loosely(tmp_path, state, monkeypatch):
    stored = state | {"extra": torch.ones(1), FILTER_KEYS[0]: torch.ones(51, 2048, 2)}
    with pytest.raises(BadInput):
        load(tmp_path, stored)
    content = (tmp_path / "a.pth").read_bytes()
    blob = hashlib.sha1(f"blob {len(content)}\0".encode() + content).hexdigest()
    monkeypatch.setattr(checkpoint_file, "_PUBLISHED_GIT_BLOB", blob)
    assert_same(load_checkpoint(tmp_path / "a.pth").network, state)


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(BadInput, match="would run code"):
        load(tmp_path, {"state_dict": MakesAFolder()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: b"", "empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer.*git lfs pull"),
        (lambda content: b"epoch,loss\n1,0.5\n", "not a PyTorch"),
        (lambda content: b"\x10\0\0\0\0\0\0\0{broken", "truncated"),
    ],
)
def test_damaged_files(tmp_path, small_checkpoint, damage, message):
    (tmp_path / "a.pth").write_bytes(damage(small_checkpoint.read_bytes()))
    with pytest.raises(BadInput, match=message):
        load_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("stored", "message"), [([1], "holds a list"), ({"w": torch.ones(1)}, "not a TDTracker")]
)
def test_other_contents(tmp_path, stored, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, stored)


def test_a_pickled_function_is_never_called(tmp_path, state):
    class WritesAFile:
        def __reduce__(self):
            return np.save, (str(tmp_path / "ran.npy"), 1)

    assert_same(load(tmp_path, {"state_dict": state, "hook": WritesAFile()}).network, state)
    assert not (tmp_path / "ran.npy").exists()
    with pytest.raises(BadInput, match=r"would run code.*state_dict"):
        load(tmp_path, torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("wrap", "raw_name", "ema_name"),
    [
        (lambda raw, ema: {"model_ema": ema, "model": raw}, "model", "model_ema"),
        (lambda raw, other: {"teacher": other, "model": raw}, "model", "teacher"),
        (
            lambda raw, ema: {
                "state_dict": {f"ema.module.{key}": value for key, value in ema.items()} | raw,
            },
            "state_dict",
            "state_dict.ema",
        ),
    ],
)
def test_of_raw_and_averaged_weights_the_user_is_told_and_may_choose(
    tmp_path, state, wrap, raw_name, ema_name
):
    ema = stored_tensors(seeded_network(widths=SMALL, seed=1))
    default, chosen = load(tmp_path, wrap(state, ema)), load(tmp_path, wrap(state, ema), weights=ema_name)
    assert_same(default.network, state)
    assert_same(chosen.network, ema)
    assert f"Using the weights {raw_name} of" in default.notes[0] and ema_name in default.notes[0]
    assert (default.origin.weights, chosen.origin.weights) == (None, ema_name)
    with pytest.raises(BadInput, match="no weights named 'best'"):
        load(tmp_path, wrap(state, ema), weights="best")


def test_a_wrappers_own_layer_is_not_passed_over(tmp_path, state):
    stored = {f"backbone.{key}": value for key, value in state.items()} | {"head.weight": torch.ones(2, 2)}
    with pytest.raises(BadInput, match=r"head\.weight.*--ignore-unknown"):
        load(tmp_path, stored)
    assert load(tmp_path, stored, ignore_unknown=True).origin.dropped == ("head.weight",)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fc_1.3.weight": torch.ones(160, 32), "fc_2.3.weight": torch.ones(120, 32)}, "160×120 grid"),
        ({"conv1_spatial.0.weight": torch.ones(16, 3, 1, 7, 7)}, "3 channels"),
        ({"conv2_spatial.0.weight": torch.ones(16, 16, 1, 4, 4)}, "even kernel"),
        ({"layernorm.weight": torch.ones(128)}, "pool to 2×2"),
        ({"layernorm.weight": torch.ones(1000)}, "1000 features"),
        (dict.fromkeys(FILTER_KEYS, torch.ones(101, 2048, 2)), "windows of about 200"),
    ],
)
def test_what_cannot_be_run_is_refused_as_that(tmp_path, state, change, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        load(tmp_path, state | change)
    assert "damaged" not in str(caught.value)
