import threading

import pytest

from tdt_deploy import BadInput
from tdt_deploy.dataset.read_ahead import read_ahead


def test_it_reads_one_part_ahead_and_lets_go_when_closed():
    made, second, closed = [], threading.Event(), threading.Event()

    def parts():
        try:
            for part in "abc":
                made.append(part)
                if part == "b":
                    second.set()
                yield part
        finally:
            closed.set()

    stream = read_ahead(parts())
    assert next(stream) == "a" and second.wait(60)
    stream.close()
    assert closed.wait(60) and made == ["a", "b"]


def test_an_error_comes_after_the_parts_before_it():
    def parts():
        yield from "ab"
        raise BadInput("It is damaged.")

    stream = read_ahead(parts())
    assert [next(stream), next(stream)] == ["a", "b"]
    with pytest.raises(BadInput, match="damaged"):
        next(stream)
