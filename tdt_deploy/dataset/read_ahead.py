"""Reading in a thread, while the caller's network runs."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def read_ahead(parts: Iterator[T]) -> Iterator[T]:
    """The same parts and errors. The next is being made while the caller has this one."""
    pool = ThreadPoolExecutor(1, "tdt-read-ahead")
    try:
        coming = pool.submit(next, parts, None)
        while (part := coming.result()) is not None:
            coming = pool.submit(next, parts, None)
            yield part
    finally:
        pool.shutdown(wait=False)  # the garbage collector may get here from any thread, even the pool's
