import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import events_at, make_events, plain_binary_maps, write_recording
from stand_in import MEMORY, StandIn, brightest
from toy_engines import toy_engine

from tdt_deploy import BadInput, Data, LiveTracker, RunOptions, Tracker
from tdt_deploy.events.sensor import Sensor
from tdt_deploy.tracking.replay import packets

EVENTS = make_events(20, per_slice=60).astype([(field, np.int64) for field in "txyp"])


def run(parts, lookahead=0, **options):
    tracker = LiveTracker(StandIn(lookahead=lookahead), **options)
    return [position for part in parts for position in tracker.push(part)] + tracker.flush()


def later(events, by_us):
    events = events.copy()
    events["t"] += by_us
    return events


@pytest.mark.parametrize("lookahead", [0, 3, 25])
def test_each_frame_gets_its_own_answer_once(lookahead):
    positions = run([later(EVENTS, 777)], lookahead, postprocess=False)
    assert [p.t_us for p in positions] == list(range(777, 200_000, 10_000))
    assert [[p.x, p.y] for p in positions] == brightest(plain_binary_maps(EVENTS, 20)).tolist()
    assert all((p.sensor_x, p.sensor_y) == (8 * p.x, 8 * p.y) for p in positions)


@given(
    steps=st.lists(
        st.sampled_from([0, 1, 300, 300, 2500, 10_000, -4000, 1_200_000]), min_size=1, max_size=30
    ),
    cuts=st.lists(st.integers(0, 30)),
    lookahead=st.sampled_from([0, 2]),
    sensor=st.sampled_from([Sensor(640, 480), Sensor(640, 480, (80, 60, 480, 360))]),
)
def test_packets_of_any_size_give_identical_positions(steps, cuts, lookahead, sensor):
    events = events_at(np.cumsum(steps))
    options = {"lookahead": lookahead, "sensor": sensor, "postprocess": True}
    assert run(np.split(events, sorted(cuts)), **options) == run([events], **options)


def test_advance_answers_every_tick_of_a_still_eye():
    tracker = LiveTracker(StandIn(lookahead=1))
    assert tracker.advance(10**9) == []  # no clock yet
    assert tracker.push(EVENTS[:60]) == tracker.advance(19_999) == []
    for tick in range(2 * MEMORY):
        assert [p.t_us for p in tracker.advance(20_000 + 10_000 * tick)] == [10_000 * tick]
    assert all(ms > 0 for ms in tracker.stage_ms.values())


@pytest.mark.parametrize("lookahead", [0, 4])
def test_an_hour_of_silence_is_skipped_and_changes_no_answer(lookahead):
    def after(gap_us, skip):
        tracker = LiveTracker(StandIn(lookahead=lookahead))
        positions = tracker.push(EVENTS)
        for t_us in () if skip else range(200_000, gap_us + 1, 10_000):
            positions += tracker.advance(t_us)
        positions += tracker.push(later(EVENTS, gap_us)) + tracker.flush()
        assert (np.diff([p.t_us for p in positions]) > 0).all()
        return tracker.ticks, [
            (p.t_us - gap_us, p.x, p.y, p.confidence) for p in positions[-21 - lookahead :]
        ]

    ticks, answers = after(3600 * 10**6, skip=True)
    assert ticks == 20 + MEMORY + 1 + 20 + lookahead
    assert answers == after(3 * 10**6, skip=False)[1]


def test_late_events_are_dropped_counted_and_logged_once(caplog):
    tracker = LiveTracker(StandIn(lookahead=0))
    parts = [EVENTS[:630], EVENTS[:7], EVENTS[630:], EVENTS[:2]]
    assert [p for part in parts for p in tracker.push(part)] + tracker.flush() == run([EVENTS])
    assert tracker.late_events == 9 and len(caplog.records) == 1


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("x", 640, "x = 640.*off the 640x480 sensor"),
        ("y", -3, "y = -3"),
        ("p", 7, "polarity 7"),
        ("t", 0, "backwards"),
        ("t", 10**15, "forwards"),
    ],
)
def test_a_bad_packet_is_named_and_leaves_no_trace(field, value, message):
    events = later(EVENTS, 5_000_000)
    bad = events[600:900].copy()
    bad[field][-1] = value
    tracker = LiveTracker(StandIn(lookahead=2))
    positions = tracker.push(events[:600])
    with pytest.raises(BadInput, match=f"packet.*{message}"):
        tracker.push(bad)
    assert positions + tracker.push(events[600:]) + tracker.flush() == run([events], 2)


def test_misuse_is_explained():
    with pytest.raises(BadInput, match="export --live"):
        LiveTracker(StandIn())
    for choice, message in (("paper", "whole recordings"), ("on", "Choose from")):
        with pytest.raises(BadInput, match=message):
            LiveTracker(StandIn(lookahead=0), postprocess=choice)
    tracker = LiveTracker(StandIn(lookahead=0))
    floats = EVENTS.astype([(field, float) for field in "txyp"])
    for packet, message in ((np.zeros((5, 4)), "no fields"), ([1], "list"), (floats, "floats")):
        with pytest.raises(BadInput, match=message):
            tracker.push(packet)
    tracker.push(EVENTS)
    with pytest.raises(BadInput, match="events' clock"):
        tracker.advance(10**15)
    assert len(tracker.flush()) == 1 and tracker.flush() == []
    with pytest.raises(BadInput, match=r"reset\(\)"):
        tracker.push(EVENTS)
    tracker.reset()
    assert tracker.push(EVENTS) + tracker.flush() == run([EVENTS])


def test_a_closed_or_displaced_tracker_refuses():
    first = LiveTracker(StandIn(lookahead=0))
    with LiveTracker(first.runner) as second:
        with pytest.raises(BadInput, match="Another stream"):
            first.push(EVENTS)
        assert second.push(EVENTS) + second.flush() == run([EVENTS])
    with pytest.raises(BadInput, match="closed"):
        second.push(EVENTS[:1])


def test_a_live_engine_takes_one_thread_and_more_do_not_spin(tmp_path):
    toy_engine(tmp_path / "live.onnx", lookahead=0)
    with LiveTracker.open(tmp_path / "live.onnx") as tracker:
        assert tracker.runner._session.get_session_options().intra_op_num_threads == 1
    with LiveTracker.open(tmp_path / "live.onnx", options=RunOptions(threads=2)) as tracker:
        settings = tracker.runner._session.get_session_options()
        assert settings.intra_op_num_threads == 2
        assert settings.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_a_sensor_that_is_not_4_to_3_is_explained_without_flags():
    with pytest.raises(BadInput, match=r"Sensor\(1280, 720, crop=\(160, 0, 960, 720\)\).*stretch=True"):
        LiveTracker(StandIn(lookahead=0), (1280, 720))


@pytest.mark.parametrize("size", [(346, 260), (320, 320), (240, 180)])
def test_a_smaller_sensor_is_not_taken_for_640x480(size):
    events = make_events(30)
    events["x"], events["y"] = events["x"] * size[0] // 640, events["y"] * size[1] // 480
    with pytest.raises(BadInput, match=r"All 5,100 events.*sensor=\(width"):
        run(np.split(events, 30))
    assert len(run([events], sensor=(640, 480))) == 30


@pytest.mark.parametrize(("unit", "scale"), [("ms", 1e-3), ("ns", 1000), ("ns", 1000.37)])
@pytest.mark.parametrize("per_slice", [100, 8000])
def test_other_units_are_not_taken_for_microseconds(unit, scale, per_slice):
    events = make_events(20, per_slice=per_slice)
    events["t"] = events["t"] * scale
    if scale == 1000.37 and per_slice == 8000:  # as dense as a still eye: only a Unix time tells
        events["t"] += np.uint64(17 * 10**17)
    with pytest.raises(BadInput, match="time_unit="):
        run(np.split(events, 20))
    assert len(run([events], time_unit=unit)) in (20, 21)


@pytest.mark.parametrize("name", ["test/5_2", "train/12_2"])
def test_real_streams_are_accepted_from_any_start_but_not_in_other_units(event_data, name):
    events = np.concatenate(list(Data(event_data / name).recordings()[0].events()))
    for start in range(0, len(events) - 200_000, 25_000):
        run(np.array_split(events[start : start + 25_000], 50))
        for scale in (1e-3, 1000):
            wrong, tracker = events[start:].copy(), LiveTracker(StandIn(lookahead=0))
            wrong["t"] = wrong["t"] * scale
            with pytest.raises(BadInput, match="time_unit="):
                for packet in np.array_split(wrong, 200):
                    tracker.push(packet)


def test_a_cameras_buffer_may_be_reused_after_push():
    tracker, buffer, positions = LiveTracker(StandIn(lookahead=0)), EVENTS[:1].copy(), []
    for event in EVENTS[:200]:
        buffer[0] = event
        positions += tracker.push(buffer)
    assert positions + tracker.flush() == run([EVENTS[:200]])


@pytest.mark.parametrize("lookahead", [0, 3])
def test_a_replay_is_one_tick_a_packet_and_agrees_with_track(tmp_path, lookahead):
    events = make_events(140, per_slice=30)
    events = events[(events["t"] // 10_000 != 50) & (events["t"] < 1_380_000)]
    (recording,) = Data(write_recording(tmp_path, frames=140, events=events)).recordings()
    tracker, positions = LiveTracker(StandIn(lookahead=lookahead), recording.sensor), []
    for tick, (end_us, packet) in enumerate(packets(recording), 1):
        positions += tracker.push(packet) + tracker.advance(end_us)
        assert tracker.ticks == tick
    positions += tracker.flush()
    track = Tracker(StandIn(lookahead=lookahead)).track(recording)
    np.testing.assert_allclose(
        [(p.t_us, p.x, p.y, p.confidence, p.blink, p.valid) for p in positions],
        np.c_[track.t_us, track.xy, track.confidence, track.blink, track.valid],
        atol=1e-4,
    )


def test_milliseconds_are_caught_at_a_low_rate_too(event_data, tmp_path):
    [recording] = Data(event_data / "train" / "7_3").recordings()
    events = np.concatenate(list(recording.events()))[::4].copy()
    events["t"] //= 1000
    tracker = LiveTracker(StandIn(lookahead=0))
    with pytest.raises(BadInput, match="time_unit"):
        for packet in np.array_split(events, len(events) // 100):
            tracker.push(packet)
    longer = np.concatenate([events] * 5)
    longer["t"] += np.repeat(np.arange(5) * (events["t"][-1] + 1), len(events))
    np.save(tmp_path / "a.npy", longer)
    with pytest.raises(BadInput, match="--time-unit"):
        Data(tmp_path / "a.npy", sensor=(640, 480)).recordings()[0].check()
