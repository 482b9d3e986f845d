"""How many streams the server's config allows a live model, and which configs an export may replace."""

import re

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tdt_deploy import BadInput, export
from tdt_deploy.model.probe import probe_frames


@pytest.fixture
def serve(small_checkpoint, tmp_path):
    def run():
        options = {"live": True, "window": 8, "calib": probe_frames(4), "max_drift": 100}
        export(small_checkpoint, triton_repository=tmp_path, **options)
        return tmp_path / "tdtracker" / "config.pbtxt"

    return run


def streams_and_idle_s(path):
    """As the server's sequence_batch_scheduler.cc and model_config_utils.cc work them out, per instance."""
    config = text_format.Parse(path.read_text(), ModelConfig())
    batching = config.sequence_batching
    streams = batching.oldest.max_candidate_sequences or max(1, config.max_batch_size)
    return streams, batching.max_sequence_idle_microseconds / 1e6 or 1


def test_a_live_model_serves_64_streams_that_may_pause(serve):
    assert streams_and_idle_s(serve()) == (64, 120)


def test_a_config_without_stream_limits_gains_them(serve):
    config = serve()
    config.write_text(re.sub(r"  (oldest|max_sequence_idle).*\n", "", config.read_text()), newline="\r\n")
    assert streams_and_idle_s(config) == (1, 1)
    assert streams_and_idle_s(serve()) == (64, 120)


def test_limits_that_the_user_chose_are_not_overwritten(serve, monkeypatch):
    config = serve()
    monkeypatch.setattr("tdt_deploy.workflows.artifact.Converter.make", None)  # refused before that work
    config.write_text(config.read_text().replace("sequences: 64", "sequences: 500"))
    with pytest.raises(BadInput, match=r"another config\.pbtxt"):
        serve()
    assert streams_and_idle_s(config) == (500, 120)
