"""From a file's name to its reader, and from its errors to ours."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

from tdt_deploy.errors import BadInput, TdtError, first_line
from tdt_deploy.events.cameras import open_aedat, open_dat, open_raw
from tdt_deploy.events.hdf5 import open_hdf5
from tdt_deploy.events.numpy_files import open_npy, open_npz
from tdt_deploy.events.source import EventSource, NotEvents
from tdt_deploy.events.text import open_csv
from tdt_deploy.files import existing_file

HDF5_SUFFIXES = (".h5", ".hdf5")
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
READERS = {
    **dict.fromkeys(HDF5_SUFFIXES, open_hdf5),
    ".npy": open_npy,
    ".npz": open_npz,
    **dict.fromkeys(TEXT_SUFFIXES, open_csv),
    ".aedat4": open_aedat,
    ".raw": open_raw,
    ".dat": open_dat,
}
_UNREADABLE = (".aedat", ".aedat2", ".aedat3", ".es")  # recordings, so a search must not pass over them
# What the libraries raise on a damaged file.
_DAMAGE = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    RuntimeError,
    BadZipFile,
    zlib.error,
    TokenError,
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the file's name to whatever goes wrong with its content."""
    try:
        yield
    except BadInput as error:
        if str(path) in str(error):
            raise
        raise type(error)(f"{path}: {error}") from error
    except PermissionError as error:
        raise BadInput(f"Cannot open {path}: permission denied.") from error
    except _DAMAGE as error:
        raise BadInput(
            f"{path} is truncated, damaged or not a recording ({first_line(error)}). Copy it again."
        ) from error


def is_recording(path: Path) -> bool:
    """For searching a folder, where a table or an array may be anything. One that cannot be read counts."""
    suffix = path.suffix.lower()
    if suffix in _UNREADABLE:  # unless it has been converted
        return not any(path.with_suffix(other).is_file() for other in READERS)
    if suffix not in READERS:
        return False
    try:
        with reading(path):
            READERS[suffix](path, None)
    except TdtError as error:
        return not isinstance(error, NotEvents)
    return True


def open_events(path: Path, order: str | None = None) -> EventSource:
    """`order`, like "xytp", is that of columns which have no names."""
    existing_file(path, "recording")
    if path.suffix.lower() not in READERS:
        raise BadInput(
            f"{path} is not a kind of recording that can be read. Those are: {', '.join(READERS)}."
        )
    with reading(path):
        return READERS[path.suffix.lower()](path, order)
