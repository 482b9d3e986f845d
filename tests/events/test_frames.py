import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import events_at, plain_binary_maps

from tdt_deploy import BadInput, Data
from tdt_deploy.events import clock, slicer
from tdt_deploy.events.frames import Events, Slices, build_frames
from tdt_deploy.events.sensor import SENSOR_3ET, Sensor
from tdt_deploy.events.slicer import Slicer

# Steps of nothing, of less than a bin, of exactly a slice, and of several.
STEPS = st.lists(
    st.sampled_from([0, 0, 1, 1, 2, 3, 700, 2500, 9999, 10_000, 35_000]), min_size=1, max_size=80
)


def on_grid(events, sensor=SENSOR_3ET):
    return sensor.events(*(events[field].copy() for field in "txyp"))


def sliced(packets, start_us):
    cutter, parts = Slicer("binary_map"), []
    for packet in filter(len, packets):
        cutter.push(on_grid(packet), start_us)
        parts.append(cutter.take(3))
    cutter.close()
    return Slices.join([*parts, cutter.take(cutter.ready)]), cutter.late_events


def test_frames_of_a_real_recording_are_the_authors(event_data, golden):
    (recording,) = Data(event_data / "test").recordings()
    slices, expected = Slices.join(list(recording.chunks())), np.load(golden / "frames_5_2.npz")
    for name in ("frames", "event_count", "blink_ratio"):
        np.testing.assert_array_equal(getattr(slices, name), expected[name])


@given(STEPS, st.sampled_from([0, -25_000, 1_700_000_000_000_000]), st.lists(st.integers(0, 80)))
def test_any_packets_give_the_frames_of_the_plain_rule(steps, start, cuts):
    events = events_at(start + np.cumsum(steps))
    t = events["t"]
    slices, late = sliced(np.split(events, sorted(cuts)), t[0])
    count = (t[-1] - t[0]) // 10_000 + 1
    np.testing.assert_array_equal(slices.frames, plain_binary_maps(events, count))
    np.testing.assert_array_equal(slices.t_us, t[0] + 10_000 * np.arange(count))
    np.testing.assert_array_equal(slices.event_count, np.bincount((t - t[0]) // 10_000))
    assert late == 0


@given(st.lists(st.integers(-6000, 9000), min_size=1, max_size=80), st.lists(st.integers(0, 80)))
def test_an_event_is_late_only_if_an_earlier_one_closed_its_slice(steps, cuts):
    events = events_at(np.cumsum(steps))
    start, newest, kept = events["t"][0], 0, []
    for event in events:
        if (index := (event["t"] - start) // 10_000) >= newest:
            newest = index
            kept.append(event)
    slices, late = sliced(np.split(events, sorted(cuts)), start)
    np.testing.assert_array_equal(slices.frames, plain_binary_maps(kept, newest + 1, start))
    assert late == len(events) - len(kept)


@given(st.lists(st.integers(0, 40_000), min_size=1, max_size=60), st.lists(st.integers(0, 60)))
def test_slight_disorder_is_sorted_across_chunks(delays, cuts):
    t = 9_000 * np.arange(len(delays)) - delays
    chunks = [Events(part, part % 4800) for part in np.split(t, sorted(cuts))]
    result = Events.join(list(clock.in_order(chunks)))
    np.testing.assert_array_equal(result.t_us, np.sort(t))
    np.testing.assert_array_equal(result.cell, result.t_us % 4800)


def test_packets_that_are_each_in_order_may_overlap_in_time():
    events = events_at([0, 6000, 9000, 1000, 5000, 12_000])
    slices, late = sliced([events[:3], events[3:]], 0)
    np.testing.assert_array_equal(slices.frames, plain_binary_maps(events, 2))
    assert late == 0


def test_event_frame_counts_and_saturates():
    events = events_at([*range(200), 10_000, 10_001])
    events["x"], events["y"], events["p"] = 17, 9, 1
    events["p"][:3] = 0
    frames = build_frames(on_grid(events), [0, 10_000, 20_000, 30_000], "event_frame").frames
    assert frames.dtype == np.uint8
    assert frames[:, :, 1, 2].tolist() == [[3, 127], [0, 2], [0, 0]]
    assert frames.sum() == 132


def test_voxel_grid_shares_each_sign_between_two_bins():
    events = events_at([100, 350, 4100, 10_000])
    events["x"], events["y"], events["p"] = [0, 8, 16, 639], [0, 0, 0, 479], [1, 0, 1, 0]
    expected = np.zeros((2, 5, 60, 80), np.float32)
    expected[0, 0, 0, 0], expected[0, :2, 0, 1], expected[0, 4, 0, 2] = 1, (-0.75, -0.25), 1
    expected[1, 0, 59, 79] = -1
    frames = build_frames(on_grid(events), [0, 10_000, 20_000], "voxel_grid").frames
    assert frames.dtype == np.float32
    np.testing.assert_allclose(frames * 15, expected, atol=1e-6)


def test_a_crowded_slice_is_refused_and_changes_nothing(monkeypatch):
    monkeypatch.setattr(slicer, "MAX_SLICE_EVENTS", 10)
    cutter = Slicer("binary_map")
    cutter.push(on_grid(events_at(np.arange(30) * 1250)), 0)
    with pytest.raises(BadInput, match="more than 10 events"):
        cutter.push(on_grid(events_at([39_000] * 5)), 0)
    cutter.push(on_grid(events_at([39_000] * 4)), 0)
    cutter.close()
    assert cutter.take(9).event_count.tolist() == [8, 8, 8, 10]


def test_a_crop_drops_what_lies_outside_it_and_maps_back():
    sensor = Sensor(1280, 720, (160, 0, 960, 720))
    events = events_at([0, 1, 2, 3])
    events["x"], events["y"], events["p"] = [159, 160, 1119, 1120], [719, 0, 719, 719], 1
    assert on_grid(events, sensor).cell.tolist() == [4800, 9599]
    assert sensor.from_grid(40.0, 30.0) == (640, 360)
    assert sensor.to_grid(np.array([640, 360])).tolist() == [40, 30]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1280, 720), r"not 4:3.*160, 0, 960, 720.*stretch=True"),
        ((640, 480, (8, 0, 640, 480)), "does not lie inside"),
        ((40_000, 30_000), "outside the limits"),
    ],
)
def test_impossible_sensors_are_refused(arguments, message):
    with pytest.raises(BadInput, match=message):
        Sensor(*arguments)


def test_the_documented_test_vector():
    rows = [
        (1000, 16, 8, 1),
        (3000, 23, 15, 1),
        (6999, 16, 8, 0),
        (8999, 16, 8, 1),
        (9000, 639, 479, 0),
        (11_000, 16, 8, 1),
    ]
    slices, _ = sliced([np.array(rows, [(field, np.int64) for field in "txyp"])], 1000)
    assert slices.t_us.tolist() == [1000, 11_000]
    assert {int(at): slices.frames.item(at) for at in np.flatnonzero(slices.frames)} == {82: 2, 4882: 13}
