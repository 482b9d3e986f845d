"""Dataclasses to and from the files that users keep: versioned JSON, and TOML that people edit."""

import dataclasses
import difflib
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tdt_deploy.errors import BadInput
from tdt_deploy.files import PathLike, escaped, read_text, write_atomic

T = TypeVar("T")
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


def to_json(record: object, indent: int = 2) -> str:
    return msgspec.json.format(
        msgspec.json.encode(escaped(msgspec.to_builtins(record))), indent=indent
    ).decode()


def write_json(path: PathLike, record: object) -> None:
    write_atomic(path, to_json(record) + "\n")


def from_json(
    text: str, kind: type[T], newest_format: int, source: str, upgrades: Mapping[int, Upgrade] | None = None
) -> T:
    """Parse a record with a `format` field. `source` starts an error's sentence, like "The ranges a.json".

    `upgrades` takes the fields of each older format to the next.
    """
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        version = fields.get("format")
        if type(version) is not int or version < 1:
            raise msgspec.ValidationError("it has no format version")
        if version > newest_format:
            raise BadInput(
                f"{source} has format {version}, and this release reads up to {newest_format}. "
                "Upgrade tdt-deploy, unless it is a file of another kind."
            )
        for older in range(version, newest_format):
            fields = (upgrades or {})[older](fields) | {"format": older + 1}
        return msgspec.convert(fields, kind)
    except (msgspec.MsgspecError, RecursionError, LookupError, TypeError) as error:
        raise BadInput(f"{source} is damaged or of another kind: {error}. Make it again.") from error


def read_json(path: PathLike, kind: type[T], newest_format: int, what: str) -> T:
    return from_json(read_text(path, what), kind, newest_format, f"The {what} {path}")


def read_toml(path: PathLike, kind: type[T], what: str) -> T:
    try:
        table = msgspec.toml.decode(read_text(path, what))
    except msgspec.DecodeError as error:
        raise BadInput(f"The {what} {path} is not valid TOML: {error}.") from error
    return from_table(table, kind, f"The {what} {path}")


def from_table(table: dict[str, Any], kind: type[T], source: str) -> T:
    """Check what a person wrote against a dataclass: an unknown key is a typo, never ignored."""
    _refuse_unknown_keys(table, kind, source)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise BadInput(f"{source} has a wrong value: {error}.") from error


def _refuse_unknown_keys(value: object, kind: Any, source: str) -> None:
    if isinstance(value, dict) and dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind)
        for key, item in value.items():
            if key not in fields:
                raise BadInput(f"{source} has an unknown key {key!r}. {suggest(key, fields)}")
            _refuse_unknown_keys(item, fields[key], source)
        return
    for inner in typing.get_args(kind):
        for item in value if isinstance(value, list) else [value]:
            _refuse_unknown_keys(item, inner, source)


def suggest(word: str, known: Iterable[str]) -> str:
    known = sorted(known)
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."


def bundled_recipes(folder: str) -> dict[str, Path]:
    """The recipes of `export/` or `calib/` by name: in the package for a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    root = package / "recipes" if (package / "recipes").is_dir() else package.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.toml"))}


def find_recipe(name_or_path: PathLike, folder: str) -> Path:
    path = Path(name_or_path)
    if path.is_file() or path.suffix:
        return path
    bundled = bundled_recipes(folder)
    if str(path) not in bundled:
        raise BadInput(f"{path} is neither a file nor a bundled recipe. {suggest(str(path), bundled)}")
    return bundled[str(path)]


def changed_fields(record: Any) -> dict[str, Any]:
    """Those of a dataclass that are not at their defaults."""
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}
