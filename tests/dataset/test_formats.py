"""Every form of one recording gives the frames of the plain rule, or says which flag it needs."""

import re
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import events_at, make_events, plain_binary_maps, write_recording

from tdt_deploy import BadInput, Data, Unavailable
from tdt_deploy.events.frames import Slices

FRAMES = 12
EVENTS = make_events(FRAMES, per_slice=150).astype([(field, np.int64) for field in "txyp"])
EXPECTED = plain_binary_maps(EVENTS, FRAMES)
VGA = {"sensor": (640, 480)}


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        for module in ("events.source", "events.cameras", "dataset.event_recording"):
            patch.setattr(f"tdt_deploy.{module}.CHUNK_EVENTS", 500)
        patch.setattr("tdt_deploy.events.evt21._CHUNK_WORDS", 501)
        patch.setattr("tdt_deploy.text_table._CHUNK_BYTES", 8000)
        yield


def read(path, **flags):
    (recording,) = Data(path, **flags).recordings()
    slices = Slices.join(list(recording.chunks()))
    assert len(slices) == recording.frame_count
    return slices


def changed(**columns):
    return np.rec.fromarrays([columns.get(field, EVENTS[field]) for field in "txyp"], names=list("txyp"))


def write_hdf5(path, datasets, **attributes):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(attributes)
    return path


def write_csv(path, events, header="t,x,y,p"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in events.tolist())]))


def write_with_faery(path, events, version=None):
    faery = pytest.importorskip("faery")
    stream = faery.events_stream_from_array(events.astype(faery.EVENTS_DTYPE), (640, 480))
    stream.to_file(path, version=version)


WRITERS = {
    "compound.h5": lambda path, e: write_hdf5(path, {"events": e}),
    "group.h5": lambda path, e: write_hdf5(path, {f"events/{field}": e[field] for field in "txyp"}),
    "root.hdf5": lambda path, e: write_hdf5(path, {f"{field}s": e[field] for field in "txyp"}),
    "tonic.npy": lambda path, e: np.save(
        path, e[["x", "y", "t", "p"]].astype([(f, e[f].dtype) for f in "xytp"])
    ),
    "one.npz": lambda path, e: np.savez(path, e),
    "four.npz": lambda path, e: np.savez_compressed(path, **{field: e[field] for field in "txyp"}),
    "events.csv": write_csv,
}
CAMERAS = {
    "evt2.raw": lambda path, e: write_with_faery(path, e, "evt2"),
    "evt3.raw": lambda path, e: write_with_faery(path, e, "evt3"),
    "cd.dat": write_with_faery,
    "dv.aedat4": write_with_faery,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_with_no_size_asks_for_it_then_gives_the_same_frames(tmp_path, name):
    WRITERS[name](tmp_path / name, EVENTS)
    with pytest.raises(BadInput, match=f"{name}.*--sensor WxH"):
        read(tmp_path)
    np.testing.assert_array_equal(read(tmp_path, **VGA).frames, EXPECTED)


@pytest.mark.parametrize("name", CAMERAS)
def test_camera_files_state_their_size(tmp_path, name):
    CAMERAS[name](tmp_path / name, EVENTS)
    np.testing.assert_array_equal(read(tmp_path).frames, EXPECTED)
    with pytest.raises(BadInput, match="states a 640x480 sensor"):
        read(tmp_path, sensor=(320, 240))


def test_a_real_camera_file(shared):
    pytest.importorskip("faery")
    slices = read(shared / "data" / "cameras" / "sample.aedat4")
    assert (len(slices), slices.event_count.sum(), slices.t_us[0]) == (59, 111_954, 1605537493718345)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"% evt 3.0\n", "--sensor WxH"),
        (b"% geometry 640x480\n", "names no encoding"),
        (b"", "lacks the header"),
    ],
)
def test_nothing_is_assumed_of_a_raw_file(tmp_path, header, message):
    path = tmp_path / "a.raw"
    write_with_faery(path, EVENTS, "evt3")
    path.write_bytes(header + re.sub(rb"\A(% .*\n)+", b"", path.read_bytes()))
    with pytest.raises(BadInput, match=message):
        read(path)
    if "--sensor" in message:
        np.testing.assert_array_equal(read(path, **VGA).frames, EXPECTED)


@given(
    name=st.sampled_from(list(WRITERS)),
    polarity=st.sampled_from(
        [EVENTS["p"] > 0, np.int8(2 * EVENTS["p"] - 1), (2 * EVENTS["p"] - 1).astype("u8")]
    ),
    coordinates=st.sampled_from(["i2", "u2", ">u4", "u8", "f4"]),
    clock=st.sampled_from([("i4", 0), ("u4", 4_000_000_000), ("u8", 1_700_000_000_000_000), ("i8", -500)]),
    jitter=st.sampled_from([0, 40, 400]),
)
def test_types_clocks_and_slight_disorder_change_nothing(
    tmp_path_factory, name, polarity, coordinates, clock, jitter
):
    polarity = polarity.astype("i8") if name.endswith(".csv") and polarity.dtype.kind == "u" else polarity
    x, y = (EVENTS[field].astype(coordinates) for field in "xy")
    events = changed(t=(EVENTS["t"] + clock[1]).astype(clock[0]), x=x, y=y, p=polarity)
    order = np.argsort(np.arange(len(events)) + np.random.default_rng(0).uniform(0, jitter, len(events)))
    path = tmp_path_factory.mktemp("variant") / name
    WRITERS[name](path, events[order])
    slices = read(path, **VGA)
    np.testing.assert_array_equal(slices.frames, EXPECTED)
    assert slices.t_us[0] == clock[1]


@given(
    name=st.sampled_from([*WRITERS, *CAMERAS]), where=st.floats(0, 1), junk=st.none() | st.binary(max_size=8)
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, where, junk):
    path = tmp_path_factory.mktemp("damaged") / name
    (WRITERS | CAMERAS)[name](path, EVENTS)
    content = path.read_bytes()
    at = int(where**3 * len(content))  # mostly in the header
    path.write_bytes(content[:at] if junk is None else content[:at] + junk + content[at + len(junk) :])
    try:
        assert read(path, **VGA).frames.max() <= 15
    except BadInput as error:
        assert name in str(error)


@pytest.mark.parametrize("name", ["compound.h5", "events.csv"])
@pytest.mark.parametrize(
    ("t", "unit", "message"),
    [
        (EVENTS["t"] / 1e6, "s", "floats"),
        (EVENTS["t"] / 1e6 + 1.7e9, "s", "floats"),
        (EVENTS["t"] / 1e3, "ms", "floats"),
        (EVENTS["t"] * 1000, "ns", "implausible"),
        (EVENTS["t"] * 1000 + 1_700_000_000_000_000_999, "ns", "implausible"),
    ],
)
def test_an_unknown_time_unit_is_asked_for(tmp_path, name, t, unit, message):
    WRITERS[name](tmp_path / name, changed(t=t))
    with pytest.raises(BadInput, match=f"{message}.*--time-unit"):
        read(tmp_path, **VGA)
    np.testing.assert_array_equal(read(tmp_path, time_unit=unit, **VGA).frames, EXPECTED)


def test_milliseconds_are_noticed_or_named_by_the_header(tmp_path):
    write_csv(tmp_path / "a.csv", changed(t=EVENTS["t"] // 1000))
    with pytest.raises(BadInput, match="implausible"):
        read(tmp_path, **VGA)
    write_csv(tmp_path / "a.csv", changed(t=EVENTS["t"] // 1000), "Time (ms),X,Y,Polarity")
    assert read(tmp_path, **VGA).event_count.tolist() == [150] * FRAMES


@pytest.mark.parametrize(
    ("code", "message"), [(0x8ECF, "ECF.*file_to_dat"), (40_000, "filter 40000|hdf5plugin")]
)
def test_a_missing_compression_plugin_is_named(tmp_path, code, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("events", (9,), EVENTS.dtype, compression=code, allow_unknown_filter=True)
    with pytest.raises(Unavailable, match=message):
        read(tmp_path, **VGA)


def test_dsec_is_read_by_a_process_that_has_not_loaded_blosc(tmp_path):
    blosc = pytest.importorskip("hdf5plugin").Blosc()
    with h5py.File(write_hdf5(tmp_path / "a.h5", {"t_offset": 0, "ms_to_idx": [0]}), "a") as file:
        for field in "txyp":
            file.create_dataset(f"events/{field}", data=EVENTS[field], compression=blosc)
    script = "import tdt_deploy as t; print(next(t.Data(input()).recordings()[0].windows(99)).frames.sum())"
    total = subprocess.check_output([sys.executable, "-c", script], input=str(tmp_path), text=True)
    assert int(total) == EXPECTED.sum()


def test_a_video_through_v2e_is_cut_into_10_ms_slices(tmp_path):
    rows = np.uint32([EVENTS["t"], EVENTS["x"] // 8 * 3, EVENTS["y"] // 8 * 3, EVENTS["p"]]).T
    video = {"frame_ts": np.arange(4) * 33_333, "frame": np.zeros((4, 180, 240), np.uint8)}
    np.testing.assert_array_equal(
        read(write_hdf5(tmp_path / "a.h5", {"events": rows, **video})).frames, EXPECTED
    )


UNNAMED = {
    "a.txt": lambda path, rows: np.savetxt(path, rows, "%d"),
    "a.npy": np.save,
    "a.npz": np.savez_compressed,
    "a.h5": lambda path, rows: write_hdf5(path, {"events": rows}),
}


@pytest.mark.parametrize("name", UNNAMED)
@pytest.mark.parametrize(("order", "layout"), [("txyp", "C"), ("xytp", "F"), ("xypt", "C"), ("tyxp", "F")])
def test_columns_with_no_names_are_told_by_their_values_or_by_a_flag(tmp_path, name, order, layout):
    UNNAMED[name](tmp_path / name, np.array(np.transpose([EVENTS[field] for field in order]), order=layout))
    if "xy" in order:
        np.testing.assert_array_equal(read(tmp_path, **VGA).frames, EXPECTED)
    else:
        with pytest.raises(BadInput, match=f"{name}.*--columns"):
            read(tmp_path, **VGA)
    np.testing.assert_array_equal(read(tmp_path, columns=order, **VGA).frames, EXPECTED)


@pytest.mark.parametrize(
    ("header", "encoding", "message"),
    [
        ("# caméra\nt (µs),x,y,p", "latin-1", None),
        ("t,x,y,p\nus,px,px,-", "utf-8", None),
        ("t,x,y,sign", "utf-8", None),
        ("", "utf-8", None),
        ("0,1,2,3", "utf-8", None),
        ("t,x,y,p", "utf-16", "not UTF-8"),
        ("Zeit,Spalte,Zeile,Polaritaet", "utf-8", "--columns"),
        ("5,oops,3,1", "utf-8", "oops"),
    ],
)
def test_a_search_reads_or_names_whatever_looks_like_events(tmp_path, header, encoding, message):
    write_csv(path := tmp_path / "a.csv", EVENTS)
    (tmp_path / "b.csv").write_text(path.read_text().replace("t,x,y,p", header), encoding)
    _, recording = Data(tmp_path, **VGA).recordings()
    if message:
        with pytest.raises(BadInput, match=f"b.csv.*{message}"):
            recording.check()
    else:
        np.testing.assert_array_equal(next(recording.windows(FRAMES)).frames, EXPECTED)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.h5", lambda path: write_hdf5(path, {"davis/left/data": np.zeros((9, 4))})),
        ("a.h5", lambda path: write_hdf5(path, {f"left/{field}": EVENTS[field] for field in "txyp"})),
        ("a.npz", lambda path: np.savez(path, t=[1], x=[1], y=[1], up=[1])),
        ("a.aedat", lambda path: path.write_text("#!AER-DAT2.0")),
    ],
)
def test_a_search_names_events_in_a_layout_that_is_not_read(tmp_path, name, write):
    write(tmp_path / name)
    with pytest.raises(BadInput, match=name):
        read(tmp_path, **VGA)


@pytest.mark.parametrize("endianness", ["little", "legacy"])
@pytest.mark.parametrize("start_us", [0, (1 << 34) - 50_000])  # the second passes the clock's wrap
def test_evt21(tmp_path, endianness, start_us):
    words = [1 << 60 | 1, 10 << 60 | 1]  # an event before the first time, and a trigger
    for t, x, y, p in EVENTS.tolist():
        t = (t + start_us) % (1 << 34)
        words.append(8 << 60 | t >> 6 << 32)
        words.append(p << 60 | t % 64 << 54 | x // 32 * 32 << 43 | y << 32 | 1 << x % 32 | 1 << (x % 32 ^ 1))
    halves = np.array(words, "<u8").view("<u4").reshape(-1, 2)
    header = f"% evt 2.1\n% format EVT21;endianness={endianness};height=480;width=640\n% end\n"
    content = halves[:, ::-1] if endianness == "legacy" else halves
    (tmp_path / "a.raw").write_bytes(header.encode() + content.tobytes())
    slices = read(tmp_path)
    np.testing.assert_array_equal(slices.frames, EXPECTED)
    assert (slices.t_us[0], slices.event_count.sum()) == (start_us, 2 * len(EVENTS))


@pytest.mark.parametrize("name", CAMERAS)
def test_a_cameras_time_unit_is_never_asked_for(tmp_path, name):
    CAMERAS[name](tmp_path / name, changed(t=EVENTS["t"] // 1000))
    assert read(tmp_path).event_count.tolist() == [len(EVENTS)]
    with pytest.raises(BadInput, match="Leave out --time-unit"):
        read(tmp_path, time_unit="ms")


@pytest.mark.parametrize(
    ("name", "flags", "events"),
    [
        ("ncars.dat", {"sensor": (304, 240), "stretch": True}, (16_165 - 93) // 8),
        ("slider_depth.txt", {"sensor": (240, 180), "time_unit": "s"}, 5000),
    ],
)
def test_real_files_of_other_data_sets(shared, name, flags, events):
    pytest.importorskip("faery")
    assert read(shared / "data" / "cameras" / name, **flags).event_count.sum() == events


def test_a_silent_gap_gives_empty_frames(tmp_path):
    events = changed(t=EVENTS["t"] + 5_000_000 * (EVENTS["t"] >= 60_000))
    frames = read(write_recording(tmp_path, events=events, labels=None)).frames
    np.testing.assert_array_equal(frames[[*range(6), *range(506, 512)]], EXPECTED)
    assert len(frames) == 512 and not frames[6:506].any()


@pytest.mark.parametrize(
    ("field", "index", "value", "message"),
    [
        ("t", -1, 365 * 86_400 * 10**6, "past the limit of 24 hours"),
        ("t", -1, 3600 * 10**6, "jumps forwards"),
        ("t", 900, 365 * 86_400 * 10**6, "jumps forwards"),
        ("t", 900, 60 * 10**6, "jumps backwards"),
        ("t", 900, 2**63 - 1, "not a possible time"),
        ("x", 900, 640, "x = 640.*off the 640x480 sensor"),
        ("y", 900, -1, "y = -1"),
        ("p", 900, 2, "polarity 2"),
    ],
)
def test_one_wild_value_is_named_before_any_frame_is_made_of_it(tmp_path, field, index, value, message):
    events = EVENTS.copy()
    events[field][index] = value
    (recording,) = Data(write_recording(tmp_path, events=events, labels=None)).recordings()
    with pytest.raises(BadInput, match=f"1_1.h5.*{message}"):
        for chunk in recording.chunks():
            assert chunk.t_us[-1] < 10_000 * FRAMES


def test_other_sensors(tmp_path):
    half = changed(x=EVENTS["x"] // 2, y=EVENTS["y"] // 2)
    np.testing.assert_array_equal(
        read(write_hdf5(tmp_path / "a.h5", {"events": half}, width=320, height=240)).frames, EXPECTED
    )
    np.savez(tmp_path / "wide.npz", events=changed(x=EVENTS["x"] * 2), sensor_size=(1280, 480, 2))
    with pytest.raises(BadInput, match=r"wide\.npz.*not 4:3.*--crop 640x480\+320\+0"):
        read(tmp_path / "wide.npz")
    np.testing.assert_array_equal(read(tmp_path / "wide.npz", stretch=True).frames, EXPECTED)
    np.save(tmp_path / "b.npy", changed(x=EVENTS["x"] + 300, y=EVENTS["y"] + 100))
    cropped = read(tmp_path / "b.npy", sensor=(1280, 720), crop=(300, 100, 640, 480))
    np.testing.assert_array_equal(cropped.frames, EXPECTED)


@pytest.mark.parametrize("height", [240, 320])
def test_a_smaller_sensor_in_the_layout_of_3et_is_not_taken_for_640x480(tmp_path, height):
    events = events_at(np.arange(20_000))
    events["x"] //= 2
    events["y"] %= height
    with pytest.raises(BadInput, match=f"320x{height}.*--sensor"):
        read(write_recording(tmp_path, events=events, labels=None))


def test_seet_has_its_own_slices_sensor_and_label_folder(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "label").mkdir()
    rows = np.uint32([[50, 0, 0, 1], [100, 3, 6, 1], [4499, 239, 179, 0], [9000, 0, 0, 0], [13_300, 0, 0, 0]])
    write_hdf5(tmp_path / "data" / "s1.h5", {"events": rows, "frame_ts": [100, 4500, 8900, 13_300]})
    (tmp_path / "label" / "s1.txt").write_text("320 240\n328 240\n336 244\n344 240\n")
    slices = read(tmp_path)
    assert (slices.t_us.tolist(), slices.event_count.tolist()) == ([100, 4500, 8900], [2, 0, 1])
    assert np.argwhere(slices.frames).tolist() == [[0, 1, 2, 1]]
    assert Data(tmp_path).recordings()[0].truth().xy.tolist() == [[40, 30], [41, 30], [42, 30.5]]


def test_the_authors_preprocessed_file_does_not_score_its_fill(tmp_path):
    order = [*range(FRAMES), *[FRAMES - 1] * 4]
    label = np.stack([np.linspace(0.25, 0.5, FRAMES), np.full(FRAMES, 0.5), np.arange(FRAMES) == 2], 1)
    datasets = {
        "frames": np.float32(EXPECTED[order] / 15).reshape(2, 8, 2, 60, 80),
        "label": label[order].reshape(2, 8, 3),
    }
    np.testing.assert_array_equal(read(write_hdf5(tmp_path / "val.h5", datasets)).frames, EXPECTED[order])
    truth = Data(tmp_path).recordings()[0].truth()
    np.testing.assert_allclose(truth.xy[:FRAMES], label[:, :2] * (80, 60))
    assert np.isnan(truth.xy[FRAMES:]).all() and truth.closed.nonzero()[0].tolist() == [2]
    with pytest.raises(BadInput, match="cannot be cropped"):
        read(tmp_path, crop=(0, 0, 320, 240))
    with pytest.raises(BadInput, match="not binary maps"):
        read(write_hdf5(tmp_path / "val.h5", {"frames": datasets["frames"] * 0.7}))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.zeros((9, 4))), "do not look like"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "structured array"),
        ("a.h5", lambda path: write_hdf5(path, {"weights": [1]}), "no t among: weights"),
        ("a.h5", lambda path: write_hdf5(path, {"events": EVENTS[:0]}), "no events"),
        (
            "a.h5",
            lambda path: write_hdf5(path, {"t": [1, 2], "x": [1], "y": [1], "p": [1]}),
            "differ in length",
        ),
        ("a.h5", lambda path: path.write_text("<html>"), "truncated, damaged"),
        ("a.png", lambda path: path.write_text("x"), "not a kind of recording"),
        ("a.h5", lambda path: None, "does not exist"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(BadInput, match=f"{name}.*{message}"):
        read(tmp_path / name, **VGA)


@pytest.mark.parametrize("origin_ns", [0, 1_700_000_000 * 10**9])
def test_a_busy_recording_in_nanoseconds_is_not_taken_for_a_quiet_one(tmp_path, origin_ns):
    events = make_events(10, per_slice=8000)
    events["t"] = events["t"] * 1000 + np.uint64(origin_ns)
    np.save(tmp_path / "a.npy", events)
    with pytest.raises(BadInput, match="--time-unit"):
        Data(tmp_path, sensor=(640, 480)).recordings()[0].check()
    assert Data(tmp_path, sensor=(640, 480), time_unit="ns").recordings()[0].frame_count == 10
