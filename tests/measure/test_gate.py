"""What benchmarks/gate.py makes of its measurements. `.ci/run` runs it for real."""

import importlib.util
import sys
from pathlib import Path

import pytest
from toy_engines import made_up_result, made_up_results

from tdt_deploy.measure.results import Check
from tdt_deploy.measure.verdict import Comparison, Finding, Side


@pytest.fixture
def gate(monkeypatch, tmp_path):
    found = importlib.util.spec_from_file_location(
        "gate", Path(__file__).parents[2] / "benchmarks" / "gate.py"
    )
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    monkeypatch.chdir(tmp_path)  # and back afterwards: the gate moves about
    monkeypatch.setattr(sys, "argv", ["gate.py", "--baseline", "no-such-commit"])
    return module


def exit_code(gate):
    with pytest.raises(SystemExit) as stopped:
        gate.main()
    return stopped.value.code


def test_a_gate_that_cannot_run_fails(gate):
    assert exit_code(gate).startswith("The gate could not run: git archive failed")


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
def test_only_pass_and_inconclusive_get_through(gate, monkeypatch, verdict, budget_met, apart, code):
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
    assert exit_code(gate) == code
