"""cuda-bindings against the driver's version."""

import fake_gpu
import pytest

from tdt_deploy import Unavailable
from tdt_deploy.convert.engine import check_builder
from tdt_deploy.runners.gpu import find_gpu

NAMED = 'too new for Fake GPU (sm89, driver for CUDA 12.8). Run pip install "cuda-bindings<13"'


@pytest.mark.parametrize(("bindings", "driver"), [(12090, 12060), (12090, 13000), (13050, 13000)])
def test_bindings_of_the_drivers_major_version_or_older_are_used(monkeypatch, bindings, driver):
    fake_gpu.install(monkeypatch, bindings_version=bindings).driver_version = driver
    assert find_gpu().arch == "sm89"


@pytest.mark.parametrize("gpu_arch", [None, "sm89"])
def test_newer_bindings_are_named_before_a_build(monkeypatch, gpu_arch):
    fake_gpu.install(monkeypatch, bindings_version=13000)
    with pytest.raises(Unavailable) as raised:
        check_builder(gpu_arch)
    assert NAMED in str(raised.value) and "no GPU" not in str(raised.value)


def test_doctor_names_newer_bindings(monkeypatch, cli):
    fake_gpu.install(monkeypatch, bindings_version=13000)
    output = " ".join(cli("doctor").output.split())
    assert NAMED in output and "needs a GPU" not in output and "without a GPU" not in output


def test_with_no_gpu_the_bindings_version_does_not_matter(monkeypatch):
    fake_gpu.install(monkeypatch, bindings_version=13000).failing["cuInit"] = "CUDA_ERROR_NO_DEVICE"
    assert not check_builder("sm89").local
