"""What benchmarks/gate.py makes of its measurements. `.ci/run` runs it for real."""

import sys

import gate
import pytest
from toy_engines import made_up_result, made_up_results

from tdt_deploy.measure.results import Check
from tdt_deploy.measure.verdict import Comparison, Finding, Side


@pytest.fixture(autouse=True)
def started_with_no_baseline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # and back afterwards: the gate moves about
    monkeypatch.setattr(sys, "argv", ["gate.py", "--baseline", "no-such-commit"])


def exit_code():
    with pytest.raises(SystemExit) as stopped:
        gate.main()
    return stopped.value.code


def test_a_gate_that_cannot_run_fails():
    assert exit_code().startswith("The gate could not run: git archive failed")


@pytest.mark.parametrize(
    ("verdict", "budget_met", "apart", "code"),
    [
        ("pass", [True], True, 0),
        ("inconclusive", [None], True, 0),
        ("pass", [False, True], True, 0),
        ("pass", [False, False], True, 1),
        ("regression", [True], True, 1),
        ("not comparable", [True], True, 1),
        ("pass", [True], False, "The gate could not run: both sides imported the same tdt_deploy."),
    ],
)
def test_only_pass_and_inconclusive_get_through(monkeypatch, verdict, budget_met, apart, code):
    verdicts, met = iter([verdict] + ["pass"] * 9), iter(budget_met)

    def compare(base, new, **options):
        sides = Side("base", package=str(base if apart else new)), Side("new", package=str(new))
        finding = Finding(next(verdicts), "", *sides)
        return Comparison(verdict=finding.verdict, threshold=0.05, max_loss_px=0, findings=[finding])

    def bench(engines, **options):
        return made_up_results(made_up_result(), budget=[Check("a.onnx", "", "", next(met))])

    for name, stand_in in {"compare": compare, "bench": bench, "install": lambda *_: "python"}.items():
        monkeypatch.setattr(gate, name, stand_in)
    monkeypatch.setattr(gate, "run", lambda *_, cwd: None)
    monkeypatch.setattr(gate, "simulate", lambda *_, **__: None)
    assert exit_code() == code
