import re
import shlex
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from toy_engines import made_up_result, made_up_results, tool

from tdt_deploy.cli import main
from tdt_deploy.report import summary

WORKFLOW = Path(__file__).parents[2] / "docs" / "examples" / "latency.yml"


def test_the_example_workflow_passes_actionlint():
    done = subprocess.run([tool("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_workflow_uses_real_flags_and_no_privilege():
    text = WORKFLOW.read_text().replace("\\\n", "")
    calls = re.findall(r'bin/tdt-deploy"? (\w+) ([^|\n]*)', text)
    assert {name for name, _ in calls} == {"simulate", "export", "compare", "bench"}
    for name, arguments in calls:
        main.get_command(None, name).make_context(name, shlex.split(arguments))
    assert ": write" not in text and "secrets." not in text


@pytest.mark.parametrize(
    "name", ["a|b", "<img src=x>", "[a](b)", "*a* _b_ `c` ~~d~~", "a\\|b &amp;", "5_2_int8"]
)
def test_a_name_stays_text_in_markdown(name):
    text = summary.bench_markdown(made_up_results(made_up_result(name)))
    inlines = [
        token.children
        for token in MarkdownIt().enable(["table", "strikethrough"]).parse(text)
        if token.children
    ]
    plain = [
        "".join(part.content for part in parts)
        for parts in inlines
        if {part.type for part in parts} == {"text"}
    ]
    assert name in plain
    assert any(line.startswith(f"{name} takes 10.0 ms") for line in plain)


def test_benchmark_entries():
    results = made_up_results(made_up_result("a", 10, error_px=2.5), made_up_result("b", 4))
    entries = [(entry["name"], entry["unit"], entry["value"]) for entry in summary.benchmark_entries(results)]
    assert entries == [("a p50", "ms", 10), ("a mean error", "px", 2.5), ("b p50", "ms", 4)]
