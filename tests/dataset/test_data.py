"""Finding recordings, cutting windows, and reading labels."""

import os
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import make_events, plain_binary_maps, pupil_path, write_dataset, write_recording

from tdt_deploy import BadInput, Data
from tdt_deploy.text_table import TextTable

FRAMES = 30
XY = pupil_path(FRAMES) + 0.5


def names(data):
    return [recording.name for recording in data.recordings()]


def truth_of(root, text, **flags):
    folder = root / "1_1" if (root / "1_1").exists() else write_recording(root)
    (folder / "label.txt").write_bytes(text.encode())
    return Data(folder, **flags).recordings()[0].truth()


def rows(xy, form="({}, {}, {})\n"):
    return "".join(form.format(x, y, int(frame == 3)) for frame, (x, y) in enumerate(xy))


def test_recordings_come_in_natural_order_and_other_files_are_passed_over(tmp_path):
    write_dataset(tmp_path / "train", ("10_1", "2_1"))
    (tmp_path / "predictions.csv").write_text("row_id,x,y\n0,1,2\n")
    (tmp_path / "list.txt").write_text("2_1\n")
    (tmp_path / "train" / "._2_1.h5").write_text("a resource fork")
    np.save(tmp_path / "filter.npy", np.zeros((3, 3)))
    np.save(tmp_path / "boxes.npy", np.random.default_rng(0).random((9, 4)))
    (tmp_path / "gaze.csv").write_text(
        "t,x,y,closed\n" + "".join(f"{t}0,{x},{y},0\n" for t, (x, y) in enumerate(XY))
    )
    (tmp_path / "notes.txt").write_text("Recorded in 2024.\nSubjects 1 to 13.\n", "utf-16")
    with h5py.File(tmp_path / "slice_metadata.h5", "w") as file:
        file["metadata_0"] = np.zeros((32, 2, 2), int)
    assert names(Data(tmp_path)) == ["2_1", "10_1"]
    assert [path.name for path in Data(tmp_path / "train/2_1/2_1.h5").files()] == ["2_1.h5", "label.txt"]


def test_a_split_picks_and_orders(tmp_path):
    write_dataset(tmp_path, ("1_1", "2_1", "3_1"))
    split = tmp_path / "list.txt"
    split.write_bytes(b"\xef\xbb\xbf3_1 \r\n1_1\r\n\r\n")
    assert names(Data(tmp_path, split)) == ["3_1", "1_1"]
    write_recording(tmp_path / "again", "2_1")
    for text, message in (("1_1\n9_9", "not under.*9_9"), ("1_1\n1_1", "twice"), ("2_1", "several")):
        split.write_text(text)
        with pytest.raises(BadInput, match=message):
            Data(tmp_path, split).recordings()


def test_a_split_skips_missing_recordings_on_request_and_counts_them(tmp_path):
    write_dataset(tmp_path)
    (split := tmp_path / "list.txt").write_text("9_9\n2_1\n8_8\n")
    data = Data(tmp_path, split, skip_missing=True)
    assert names(data) == ["2_1"] and "Skipped 2 of the 3" in data.notes()[0]
    split.write_text("9_9\n")
    with pytest.raises(BadInput, match="None of the recordings"):
        data.recordings()


def test_a_search_opens_each_file_a_fixed_number_of_times(tmp_path, monkeypatch):
    for index in range(30):
        (tmp_path / f"{index}.csv").write_text("t,x,y,p\n0,1,2,1\n")
    (tmp_path / "labels.txt").write_text(rows(XY))
    opened = []
    monkeypatch.setattr("tdt_deploy.dataset.data.is_recording", lambda path: not opened.append(path))
    assert len(Data(tmp_path).recordings()) == 30 and len(opened) <= 60


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, and names of any bytes")
def test_links_in_a_loop_and_latin_1_names(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (write_recording(tmp_path, name) / "up").symlink_to(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (recording,) = Data(tmp_path).recordings()
    assert recording.name == name and len(recording.truth().xy) == FRAMES
    (tmp_path / "loop.h5").symlink_to("loop.h5")
    for path in (tmp_path, tmp_path / "loop", tmp_path / "loop.h5"):
        with pytest.raises(BadInput, match="loop"):
            Data(path).recordings()


def test_labels_are_not_shared_between_the_recordings_of_a_folder(tmp_path):
    folder = write_recording(tmp_path)
    np.save(folder / "other.npy", make_events(FRAMES, seed=5))
    assert [r.truth() is not None for r in Data(folder).recordings()] == [True, False]


def test_fingerprints_follow_the_content(tmp_path):
    for folder, seed in (("a", 0), ("b", 0), ("c", 1)):
        write_recording(tmp_path / folder, seed=seed)
    a, b, c = (recording.fingerprint() for recording in Data(tmp_path).recordings())
    assert a == b != c


@pytest.mark.parametrize("window", [1, 7, 150, 1000])
def test_windows_are_whole_but_for_the_last(tmp_path, window):
    events = make_events(300, per_slice=20)
    (recording,) = Data(write_recording(tmp_path, events=events, labels=None)).recordings()
    windows = [slices.frames for slices in recording.windows(window)]
    assert {len(frames) for frames in windows[:-1]} <= {window} and 0 < len(windows[-1]) <= window
    np.testing.assert_array_equal(np.concatenate(windows), plain_binary_maps(events, 300))


@pytest.mark.parametrize("labels", [FRAMES - 2, FRAMES + 2])
def test_the_labels_set_the_length(tmp_path, labels):
    (recording,) = Data(write_recording(tmp_path, frames=labels, events=make_events(FRAMES))).recordings()
    assert sum(map(len, recording.chunks())) == len(recording.truth().xy) == labels


@pytest.mark.parametrize(
    "text",
    [
        rows(XY),
        "\ufeff" + rows(XY, "({}, {}, {})\r\n") + "\r\n\r\n",
        "x,y,close\n" + rows(XY, "{},{},{}\n"),
        "Subject 4 of 13\n\nClosed;Y;X\n" + rows(XY, "{2};{1};{0}\n").replace(".", ",") + ";;\n",
        "# x y closed\n" + rows(XY, "  {}   {} {}\n"),
        rows(XY, "{}\t{}\t{}\t\n"),
        rows(XY, '"{}","{}","{}"\r'),
        rows(XY, "[{:e}, {:e}, {}],\n"),
        rows(XY, '"({}"," {}"," {})"\n'),
        rows(XY, '"({}, {}, {})"\n'),
        ",y (px),x (px),eye_closed\n" + rows(XY, "9,{1},{0},{2}\n").replace(",0\n", ",False\n"),
        "Session,,\n" + rows(XY, "{},{},{}\n"),
        "x,y,closed\n-,-,-\n" + rows(XY, "{},{},{}\n"),
    ],
    ids=range(13),
)
def test_labels_as_people_save_them(tmp_path, text):
    truth = truth_of(tmp_path, text)
    np.testing.assert_array_equal(truth.xy, XY / 8)
    assert truth.closed.nonzero()[0].tolist() == [3]


@given(
    values=st.lists(st.tuples(*[st.floats(-1e6, 1e6)] * 3), min_size=1, max_size=8),
    delimiter=st.sampled_from([",", ", ", ";", "\t", " ", "  "]),
    brackets=st.sampled_from(["{}", "({})"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    header=st.booleans(),
)
def test_a_table_gives_back_what_was_written(tmp_path_factory, values, delimiter, brackets, newline, header):
    lines = [brackets.format(delimiter.join(map(str, row))) for row in [("a", "b", "c")] * header + values]
    path = tmp_path_factory.mktemp("table") / "table.txt"
    path.write_bytes(newline.join(lines).encode())
    table = TextTable(path, "table")
    assert (table.names, table.count()) == (["a", "b", "c"] * header, (len(values), len(values)))
    np.testing.assert_array_equal(np.transpose(table.read([0, 1, 2], [float] * 3)), values)


@pytest.mark.parametrize(
    ("header", "form", "empty"),
    [
        ("x,y\n", "{},{}\n", ",\n"),
        ("", "{},{}\n", ",\n"),
        ("0,1\n", "{},{}\n", ",\n"),
        ("", "{}\t{}\n", "\t\n"),
        ("", "{} {}\n", " \n"),
        ("", "{},{},{}\n", ",,0\n"),
        ("x;y;closed\n", "{};{};{}\n", ";;\n"),
        ("frame,x,y\n", "7,{},{}\n", "7,,\n"),
        ('"x","y"\n', '"{}","{}"\n', '"",""\n'),
        ("x,y,closed\n", "{},{},{}\n", "NA,NA,NA\n"),
    ],
)
@pytest.mark.parametrize("missing", [range(4), range(10, 14), range(20, FRAMES)])
def test_empty_label_cells_keep_their_place(tmp_path, header, form, empty, missing):
    lines = [empty if frame in missing else form.format(*xy, 0) for frame, xy in enumerate(XY)]
    expected = XY / 8
    expected[missing] = np.nan
    np.testing.assert_array_equal(truth_of(tmp_path, header + "".join(lines)).xy, expected)


@pytest.mark.parametrize("stride", [1, 5])
def test_a_spreadsheets_padding_is_not_frames(tmp_path, stride):
    truth = truth_of(tmp_path, rows(XY[::stride], "{},{}\n") + ",\n" * 100)
    np.testing.assert_array_equal(truth.xy[::stride], XY[::stride] / 8)


def test_labels_at_20_hz_are_not_stretched(tmp_path):
    truth = truth_of(tmp_path, rows(XY[::5]))
    np.testing.assert_array_equal(truth.xy[::5], XY[::5] / 8)
    assert len(truth.xy) == FRAMES and np.isnan(truth.xy).any(1).sum() == 24


def test_zeros_are_never_truth_whatever_their_file_is_called(tmp_path):
    assert truth_of(tmp_path, "0.0, 0.0, 0\n" * FRAMES) is None


def test_labels_that_may_be_in_grid_units_need_a_flag(tmp_path):
    with pytest.raises(BadInput, match="--label-units grid"):
        truth_of(tmp_path, rows(XY / 8))
    np.testing.assert_array_equal(truth_of(tmp_path, rows(XY / 8), label_units="grid").xy, XY / 8)
    np.testing.assert_array_equal(truth_of(tmp_path, rows(XY / 8), label_units="sensor").xy, XY / 64)
    with pytest.raises(BadInput, match="far outside 80x60"):
        truth_of(tmp_path, rows(XY), label_units="grid")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rows(XY[:17]), "17 labels.*30 slices"),
        (rows(XY[:9]) + "(1, oops, 0)\n" + rows(XY[10:]), "oops.*line 10"),
        (rows(XY[:9]) + "(301, 5, 200, 5, 0)\n" + rows(XY[10:]), "line 10"),
        (rows(XY[:29]) + "(301, 2", "line 30"),
        ("(?, ?, 0)\n" + rows(XY[1:]), "not a full row"),
        (rows(XY, "{2}, {0}, {1}\n"), "third value"),
        (rows(XY, "7, {}, {}, {}\n"), "4 columns"),
        (rows(XY / 640), "from 0 to 1"),
        ("x, y\n", "no rows"),
        ("x,y\n#DIV/0!,200\n" + rows(XY[1:], "{},{}\n"), "DIV/0"),
        ("row,column\n" + rows(XY, "{1},{0}\n"), "named x"),
    ],
    ids=range(11),
)
def test_labels_that_cannot_be_trusted_are_refused(tmp_path, text, message):
    with pytest.raises(BadInput, match=f"label.txt.*{message}"):
        truth_of(tmp_path, text)


def test_a_search_names_what_it_passes_over_and_a_gaze_table_does_not_stop_it(tmp_path):
    write_recording(tmp_path)
    times = np.cumsum(np.random.default_rng(0).integers(9, 12, 200))
    rows = "".join(f"{t},{300 + t % 17},{200 + t % 7},{int(50 < t < 90)}\n" for t in times)
    (tmp_path / "gaze.csv").write_text("timestamp,x,y,blink\n" + rows)
    np.savez(tmp_path / "odd.npz", t=times, xy=np.zeros((200, 2)), p=times % 2)
    assert [recording.name for recording in Data(tmp_path).recordings()] == ["1_1"]
    [note] = Data(tmp_path).notes()
    assert "gaze.csv" in note and "odd.npz" in note and "label" not in note


def test_inspect_gives_the_facts_of_a_file_that_needs_flags(cli, shared):
    shown = cli("inspect", shared / "data" / "cameras" / "slider_depth.txt").output
    assert "5,000" in shown and "to 239" in shown and "--time-unit" in shown
