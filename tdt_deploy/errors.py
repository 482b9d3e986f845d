"""The kinds of failure that users can act on. Each message names the file, the cause and the next step."""

import re
from collections.abc import Sequence

# PyTorch on a CPU, ONNX Runtime and OpenVINO raise no special type when an allocation fails.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|can(no|')t allocate memory|failed to allocate|bad[_ ]alloc",
    re.IGNORECASE,
)
SMALLER_ENGINE = "Free some memory, or use an engine with a smaller window or batch."


class TdtError(Exception):
    """Base of every error that the package raises on purpose."""

    exit_code: int


class CheckFailed(TdtError):
    """The job ran and its result is not acceptable: drift, accuracy, a budget or a regression."""

    exit_code = 1


class BadInput(TdtError):
    """A file or an option is wrong."""

    exit_code = 2


class Unavailable(TdtError):
    """The job cannot be done on this machine: no GPU, a missing package, a full disk."""

    exit_code = 3


def out_of_memory(error: BaseException, advice: str = SMALLER_ENGINE) -> Unavailable | None:
    """What to raise if `error`, or the library's error that it quotes, is a failed allocation."""
    cause: BaseException | None = error
    while isinstance(cause, BadInput | CheckFailed):
        cause = cause.__cause__
    if cause is None or isinstance(cause, Unavailable):
        return None
    if not (isinstance(cause, MemoryError) or _NO_MEMORY.search(str(cause))):
        return None
    on_gpu = re.search("cuda|cublas|cudnn", first_line(cause), re.IGNORECASE)
    return Unavailable(f"{'The GPU' if on_gpu else 'This machine'} ran out of memory. {advice}")


def explain(error: Exception, memory_advice: str = SMALLER_ENGINE) -> TdtError | None:
    """What to tell the user of a failure that ended a job. None means a defect, which keeps its traceback."""
    if isinstance(error, OSError) and error.filename is not None:
        return BadInput(f"Cannot open {error.filename}: {str(error.strerror).lower()}.")
    return out_of_memory(error, memory_advice) or (error if isinstance(error, TdtError) else None)


def listed(names: Sequence[str], shown: int = 4) -> str:
    """The first few names, and how many more there are."""
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def flag(name: str) -> str:
    """An option as the command line spells it."""
    return "--" + name.replace("_", "-")
