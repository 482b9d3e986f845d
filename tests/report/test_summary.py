import pytest
from markdown_it import MarkdownIt
from toy_engines import made_up_result, made_up_results

from tdt_deploy.report import summary
from tdt_deploy.report.headline import unsteady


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


def test_a_doubt_is_not_repeated_as_a_note():
    result = made_up_result(spread=0.3)
    results = made_up_results(result, notes=[*unsteady("a.onnx", result), "Another note."])
    text = summary.bench_markdown(results)
    assert text.count("between processes") == 1 and "Another note" in text
