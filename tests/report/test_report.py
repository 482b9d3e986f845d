import html
import json
import os
import re
import subprocess

import numpy as np
import pytest
from recordings import pupil_path, write_recording
from toy_engines import made_up_result, made_up_results, tool, toy_engine

import tdt_deploy
from tdt_deploy.measure.results import Check
from tdt_deploy.measure.scoring import Truths
from tdt_deploy.measure.session import Measured
from tdt_deploy.measure.timing import Latency
from tdt_deploy.report import tables
from tdt_deploy.report.page import render_report
from tdt_deploy.report.worst import worst_frames
from tdt_deploy.runners.base import RunOptions

# The report runs no script, so a second page frames it and says what the browser made of it.
INSPECTOR = """<iframe src="report.html" style="width: 400px" onload="
const page = this.contentDocument, root = page.documentElement;
document.body.textContent = JSON.stringify({
  text: page.body.innerText,
  tags: [...new Set([...page.querySelectorAll('*')].map(element => element.localName))],
  pictures: [...page.images].map(image => [image.src.slice(0, 5), image.naturalWidth, image.alt]),
  overflow: root.scrollWidth - root.clientWidth,
})"></iframe>"""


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
    options = {"budget": "budget.toml", "html": "report.html", "worst_frames": 2}
    results = tdt_deploy.bench(engines, data="data", seconds=0.01, processes=1, threads=1, **options)

    page = browse(tmp_path)
    assert page["text"].split("\n\n")[1] == "Over budget: 2 of 2 limits broken."
    for words in (engine, recording, results.command, results.environment.cpu, "1.79"):
        assert words in page["text"]
    assert not {"b", "script", "link", "a"} & set(page["tags"])
    assert len(page["pictures"]) == 3 + 2 + 2
    assert all(scheme == "data:" and width > 0 and alt for scheme, width, alt in page["pictures"])
    assert page["overflow"] == 0


def test_a_report_with_no_data_claims_no_accuracy():
    on_gpu = made_up_result("a.engine", 1.2, device="cuda", device_ms=Latency.of([0.75]))
    page = render_report(made_up_results(made_up_result("best.pth", 300), on_gpu))
    assert "<h1>a.engine takes 1.20 ms a window, 250× the speed of best.pth.</h1>" in page
    assert "Accuracy was not measured" in page and "B on device" in page and "0.750" in page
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
    assert tables.headlines(results)[0].startswith(verdict)


@pytest.mark.parametrize("lookahead", [None, 3])
def test_the_worst_frames_are_apart_and_their_heatmaps_peak_at_the_answer(tmp_path, lookahead):
    truths = Truths.read(tdt_deploy.Data(write_recording(tmp_path, frames=90)))
    engine = toy_engine(tmp_path / "a.onnx", (45, 12), lookahead=lookahead)
    measured = Measured(str(engine), RunOptions(), tracks=[np.tile([45, 12], (90, 1))])
    first, second = worst_frames([measured], truths, 2)
    assert first.frame == np.hypot(*(pupil_path(90) / 8 - (45, 12)).T).argmax()
    assert abs(second.frame - first.frame) > 20
    assert np.unravel_index(first.heatmaps[0].argmax(), (60, 80)) == (12, 45)
    assert np.hypot(*(np.argwhere(first.events > 1).mean(0)[::-1] - first.truth_xy)) < 2
