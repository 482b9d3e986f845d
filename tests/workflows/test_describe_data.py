from recordings import write_dataset, write_recording

from tdt_deploy import Data
from tdt_deploy.workflows.describe_data import recording_rows


def test_one_recording(tmp_path):
    assert dict(recording_rows(Data(write_recording(tmp_path)))) == {
        "kind": "recording 1_1",
        "sensor": "640x480",
        "frames": "30 of 10 ms: 0.30 s",
        "starts at": "0 µs",
        "events": "9,000; in a slice, 300 typically and 300 at most",
        "labels": "30, 0 with the eye closed",
    }


def test_a_folder(tmp_path):
    write_recording(write_dataset(tmp_path), "3_1", frames=40, labels="zeros")
    rows = recording_rows(Data(tmp_path))
    assert rows[0] == ("kind", "3 recordings, 100 frames")
    assert rows[3] == ("3_1", "40 frames, 640x480; labels: none, or only zeros")
