"""Checked reads, and writes that appear whole or not at all."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tdt_deploy.errors import BadInput, Unavailable

PathLike = str | os.PathLike[str]

MAX_MODEL_BYTES = 1 << 30
MAX_TEXT_BYTES = 256 << 20


def existing_file(path: PathLike, what: str, max_bytes: int | None = None) -> Path:
    """`path`, once it is known to be a non-empty file. `what` is a noun, like "checkpoint"."""
    path = Path(path)
    if not path.is_file():
        cause = "is not a file" if path.exists() else "does not exist"
        raise BadInput(f"The {what} {path} {cause}. Check the path.")
    size = path.stat().st_size
    if size == 0:
        raise BadInput(f"The {what} {path} is empty. Copy or write it again.")
    if max_bytes is not None and size > max_bytes:
        raise BadInput(f"The {what} {path} is {size >> 20} MiB, past the limit of {max_bytes >> 20} MiB.")
    return path


def read_text(path: PathLike, what: str) -> str:
    try:
        return existing_file(path, what, MAX_TEXT_BYTES).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(
            f"The {what} {path} is not UTF-8 text. Check the path, or save it as UTF-8."
        ) from error


def escaped(value: Any) -> Any:
    """JSON-like data with each byte of a file name that is not UTF-8 written out, as in the terminal."""
    if isinstance(value, dict):
        return {escaped(key): escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    """Turn the system's refusal to write `path` into an error of ours."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Unavailable(f"Cannot write {path}: the disk is full. Free some space and retry.") from error
        raise BadInput(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once the block ends without an error.

    The block makes a file there, or a folder if `path` is new or an empty folder.
    """
    target = Path(os.path.realpath(path))
    # An existing folder is filled from inside: it may be a mount point, or someone's working folder.
    fill = os.path.isdir(target)
    scratch = (target if fill else target.parent) / f".{secrets.token_hex(4)}.partial"
    try:
        with write_errors(path):
            scratch.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            if scratch.is_file():
                if os.path.lexists(target) and not target.is_file():
                    raise BadInput(f"The output {path} exists and is not a plain file. Give a file name.")
                with scratch.open("rb+") as file:
                    os.fsync(file.fileno())
                if target.exists():
                    shutil.copymode(target, scratch)
            if fill:
                for entry in scratch.iterdir():
                    entry.replace(target / entry.name)
            else:
                scratch.replace(target)
    finally:
        if os.path.isdir(scratch):
            shutil.rmtree(scratch, ignore_errors=True)
        elif os.path.exists(scratch):
            scratch.unlink()


def write_atomic(path: PathLike, content: bytes | str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(
            content.encode(errors="backslashreplace") if isinstance(content, str) else content
        )
