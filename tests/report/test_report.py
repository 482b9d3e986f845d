import html
import json
import os
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from recordings import pupil_path, write_recording
from toy_engines import made_up_result, made_up_results, tool, toy_engine

import tdt_deploy
from tdt_deploy.dataset import Truth
from tdt_deploy.measure.diagnosis import diagnose
from tdt_deploy.measure.movement import Movement
from tdt_deploy.measure.results import Check
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.session import Measured
from tdt_deploy.measure.timing import Latency
from tdt_deploy.measure.worst import worst_frames
from tdt_deploy.report import headline, tables
from tdt_deploy.report.diagnosis import cause_sentence, diagnosis_tables
from tdt_deploy.report.page import render_report
from tdt_deploy.runners.base import RunOptions
from tdt_deploy.tracking.tracker import Track

# The report runs no script, so a second page frames it and says what the browser made of it.
INSPECTOR = """<iframe src="report.html" style="width: 390px" onload="
const page = this.contentDocument, root = page.documentElement;
document.body.textContent = JSON.stringify({
  text: page.body.innerText,
  tags: [...new Set([...page.querySelectorAll('*')].map(element => element.localName))],
  pictures: [...page.images].map(image => [image.src.slice(0, 5), image.naturalWidth, image.alt]),
  hidden: [...page.querySelectorAll('td')].filter(td => td.textContent && !td.closest('details:not([open])'))
    .filter(td => (box => !box.width || box.right > root.clientWidth)(td.getBoundingClientRect())).length,
  smallest: Math.min(...[...page.images].filter(i => i.width).map(i => i.width / i.naturalWidth)),
  overflow: root.scrollWidth - root.clientWidth,
})"></iframe>"""


def track_of(xy, confidence=1.0, event_count=500):
    ones = np.ones(len(xy))
    return Track(xy, confidence * ones, 0 * ones, event_count * ones, ones, ones < 0, ones > 0, xy)


def browse(folder):
    (folder / "inspector.html").write_text(INSPECTOR)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--allow-file-access-from-files",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [tool("chromium"), *flags, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    page = subprocess.run(
        [*command, (folder / "inspector.html").as_uri()], capture_output=True, timeout=120, check=True
    )
    return json.loads(html.unescape(re.search("<body>(.*)</body>", page.stdout.decode(), re.S)[1]))


@pytest.mark.slow
def test_the_report_in_a_browser(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    engine, recording = "<b>$x^{$ & {{7*7}}.onnx", '"><img src=x onerror=alert(1)>'
    write_recording("data", recording)
    write_recording("data", "2_1", seed=1)
    (tmp_path / "budget.toml").write_text("[[limit]]\nmax_mean_px = 0.1")
    engines = [toy_engine("a.onnx"), toy_engine(engine, lookahead=2)]
    options = {"budget": "budget.toml", "html": "report.html", "worst_frames": 2, "profile": True}
    results = tdt_deploy.bench(engines, data="data", seconds=0.01, processes=1, threads=1, **options)

    page = browse(tmp_path)
    assert page["text"].split("\n\n")[1] == "Over budget: 2 of 2 limits broken."
    for words in (
        engine,
        recording,
        results.command,
        results.environment.cpu,
        "Error by eye speed",
        "call overhead",
    ):
        assert words in page["text"]
    assert not {"b", "script", "link", "a"} & set(page["tags"])
    assert len(page["pictures"]) == 3 + 2 + 2 * 3
    assert all(scheme == "data:" and width > 0 and alt for scheme, width, alt in page["pictures"])
    assert (page["overflow"], page["hidden"]) == (0, 0)
    assert page["smallest"] > 0.7  # no figure's text has shrunk past reading
    assert "1.79" not in page["text"]  # beside a tick on a CPU


def test_a_report_with_no_data_claims_no_accuracy():
    on_gpu = made_up_result("a.engine", 1.2, device="cuda", device_ms=Latency.of([0.75]))
    page = render_report(made_up_results(made_up_result("best.pth", 300), on_gpu))
    assert (
        "<h1>a.engine takes 1.20 ms a window, 250× the speed of best.pth (95% interval 245 to 255).</h1>"
        in page
    )
    assert "Accuracy was not measured" in page and "a.engine on device" in page and "0.750" in page
    assert page.count("<img") == 1


@pytest.mark.parametrize(
    ("met", "verdict"),
    [
        ([True, None], "Within budget: 1 of 1"),
        ([True, False], "Over budget: 1 of 2"),
        ([None], "Budget not checked"),
    ],
)
def test_the_verdict_comes_first(met, verdict):
    results = made_up_results(made_up_result(), budget=[Check("a.onnx", "", "", each) for each in met])
    assert headline.headlines(results)[0].startswith(verdict)


@pytest.mark.parametrize("lookahead", [None, 3])
def test_the_worst_frames_are_apart_and_their_heatmaps_peak_at_the_answer(tmp_path, lookahead):
    truths = Truths.read(tdt_deploy.Data(write_recording(tmp_path, frames=90)))
    engine = toy_engine(tmp_path / "a.onnx", (45, 12), lookahead=lookahead)
    measured = Measured(str(engine), RunOptions(), tracks=[track_of(np.tile([45, 12], (90, 1)))])
    first, second = worst_frames([measured], truths, 2)
    assert first.frame == np.hypot(*(pupil_path(90) / 8 - (45, 12)).T).argmax()
    assert abs(second.frame - first.frame) > 20
    assert np.unravel_index(first.heatmaps[0].argmax(), (60, 80)) == (12, 45)
    assert np.hypot(*(np.argwhere(first.events > 1).mean(0)[::-1] - first.truth_xy)) < 2


def test_with_no_labels_the_worst_frames_are_the_least_confident(tmp_path):
    truths = Truths.read(tdt_deploy.Data(write_recording(tmp_path, frames=90, labels=None)))
    confidence = np.ones(90)
    confidence[[10, 12, 70]] = 0.3, 0.1, 0.4
    track = track_of(np.tile([45, 12], (90, 1)), confidence)
    measured = [Measured(str(toy_engine(tmp_path / "a.onnx")), RunOptions(), tracks=[track])]
    assert [frame.frame for frame in worst_frames(measured, truths, 2)] == [12, 70]
    page = render_report(
        made_up_results(made_up_result(drift_px=0)), truths, measured, worst_frames(measured, truths, 1)
    )
    assert "Least confident frames" in page and "a.onnx: confidence 0.10" in page


def test_doubts_stand_beside_the_headline():
    slow = replace(made_up_result("best.pth"), latency_ms=Latency.of(np.linspace(670, 1056, 9)))
    results = made_up_results(slow, made_up_result(ms=78))
    header = re.search("<header.*</header>", render_report(results), re.S)[0]
    low, high = map(float, re.search(r"11\.1× .*interval (\S+) to (\S+)\)", header).groups())
    assert low < 670 / 78 * 1.1 and high > 1056 / 78 / 1.1
    assert "too few calls: 9, of 670 to 1,056 ms" in header and "between processes" in header


def test_a_steady_run_has_no_doubts():
    steady = {"latency_ms": Latency.of([10, 10.1, 10.2] * 10), "process_calls": [10] * 3}
    assert headline.doubts(made_up_results(*(replace(made_up_result(n), **steady) for n in "ab"))) == []


@pytest.mark.parametrize(
    ("engines", "names"),
    [
        ("x/a.onnx y/z/b.pth", "a.onnx b.pth"),
        ("m/old/a.onnx m/new/a.onnx a.onnx", "old/a.onnx new/a.onnx a.onnx"),
        ("m/a.onnx openvino:m/a.onnx", "a.onnx openvino:a.onnx"),
        ("m/a.onnx m/a.onnx", "a.onnx (1) a.onnx (2)"),
    ],
)
def test_engines_go_by_their_shortest_distinct_names(engines, names):
    assert " ".join(tables.short_names(engines.split())).replace(os.sep, "/") == names


@pytest.mark.parametrize(
    ("spoilt", "cause", "table", "cell"),
    [
        (slice(None), "its bias of +3.0 px in x and -4.0 px in y, it would be 0.00", "Bias", "-4.00"),
        (slice(20, 40), "with under 100 events (20)", "event rate", "5.00 (20)"),
        (slice(149, 162), "at 50 px/s or more (13)", "eye speed", "5.00 (13)"),
        (slice(400, None), "in the unfilled last window (15)", "window", "5.00 (15)"),
        (slice(260, 290), "just after a blink (30)", "blinks", "5.00 (30)"),
        (slice(0), "no single cause", "Bias", "0.00"),
    ],
)
def test_the_cause_of_a_bad_score_is_named(spoilt, cause, table, cell):
    frames = np.arange(415)
    xy = np.stack([np.interp(frames, [150, 160], [20, 40]), np.full(415, 30.0)], 1)
    truth, answers = Truth(xy, frames // 10 == 25), xy.copy()
    answers[spoilt] += (3, -4)
    track = track_of(answers, event_count=np.where(frames // 20 == 1, 50, 500))
    found = diagnose(made_up_result(), track, xy, Movement.of(truth))
    assert cause in cause_sentence("a", found)
    assert cell in next(each for each in diagnosis_tables({"a": found}) if table in each.title).rows[0]
