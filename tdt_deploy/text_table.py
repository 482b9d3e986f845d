"""Tables of numbers in text files, as people and spreadsheets save them. Read in chunks."""

import csv
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from tdt_deploy.errors import BadInput

_CHUNK_BYTES = 1 << 19
_HEAD_LINES = 100
_MAX_LINES_ABOVE = 10_000  # of any kind, above the first full row
_MAX_LINE = 1 << 16
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|n/?a|true|false", re.IGNORECASE)
_SPREADSHEET_ERROR = re.compile(r"#([A-Z/0]+[!?]|N/A|#+[,;\t])")  # a damaged row, not a comment
_DTYPES = {str: object, float: np.float64, int: np.int64}
_UNIT = re.compile(r"[(\[]?([mµun]?s|sec|px|pixels?|-)[)\]]?", re.IGNORECASE)
_FILLER = ' \t\r\n,;|"'


class TextTable:
    """Rows split by commas, semicolons, tabs, bars or spaces, perhaps in brackets, perhaps under a header.

    Blank lines, `#` comments and a title above the header are skipped. An empty cell is NaN. A row of only
    empty cells is skipped too, unless `gaps` says that it holds a place. `what` is a noun, like "label file".
    """

    def __init__(self, path: Path, what: str, gaps: bool = False) -> None:
        self.path, self._what, self._gaps = path, what, gaps
        above = self._find_first_row()
        # Rows with empty cells may come before the first full one.
        while above and (self._is_gap(above[-1][1]) or self._is_sparse(above[-1][1])):
            self._first_line = above.pop()[0]
        lines = [line for _, line in above if line.strip(_FILLER)]
        upper, names = (self._cells(line.lstrip("#% ").lower()) for line in ["", "", *lines][-2:])
        self.units = [""] * len(names)  # from a row of them under the header
        if len(upper) == len(names) and any(map(_UNIT.fullmatch, names)) and "x" not in names:
            names, self.units = upper, names
        while self.first_row[-1] == "" and len(self.first_row) > len(names):
            self.first_row.pop()
        is_title = sum(map(bool, names)) < 2  # a spreadsheet pads it with empty cells
        is_header = len(names) >= len(self.first_row) and not (is_title or any(map(_NUMBER.fullmatch, names)))
        self.names = names if is_header else []  # in lower case; empty without a header
        # Passing over a damaged first row as a title would shift every other row by one.
        if not is_header and lines and _is_row(lines[-1]) and any(map(_NUMBER.fullmatch, names)):
            raise self.error(f"has {lines[-1].strip()[:80]!r}, not a full row of numbers. Correct it")
        # So would taking for a row the numbers that pandas writes over columns that have no names.
        if not above and self.first_row in (["0", "1"], ["0", "1", "2"], ["0", "1", "2", "3"]):
            self._first_line += 1

    def _find_first_row(self) -> list[tuple[int, str]]:
        """Set the delimiter from the first row of two or more numbers. Returns the lines above it."""
        above: list[tuple[int, str]] = []
        texts = 0
        for number, line in itertools.islice(self._lines(), _MAX_LINES_ABOVE):
            if line.strip(_FILLER + "0123456789"):
                texts += 1
            if texts > _HEAD_LINES:
                break
            if _is_row(line):
                # Commas come after the marks that are used where a comma is the decimal point.
                marks = ("\t", ";", "|", ",", None)
                self._delimiter = max(marks, key=lambda mark: _share_of_numbers(line, mark))
                # Spaces also split a title, such as "Session 2 of 3".
                if _share_of_numbers(line, self._delimiter) > (0 if self._delimiter else 0.5):
                    self._first_line, self.first_row = number, self._cells(line)
                    return above
            if line:
                above.append((number, line))
        raise self.error("has no rows of numbers. Check the path")

    def _is_gap(self, line: str) -> bool:
        """Whether it is a row of empty cells that holds a place."""
        if not self._gaps or line.strip(_FILLER):
            return False
        return self._delimiter in line if self._delimiter else line == " " * (len(self.first_row) - 1)

    def _is_sparse(self, line: str) -> bool:
        cells = self._cells(line)
        filled = [cell for cell in cells if cell]
        return len(cells) > len(filled) == 1 and bool(_NUMBER.fullmatch(filled[0]))

    def error(self, problem: str) -> BadInput:
        return BadInput(f"The {self._what} {self.path} {problem}.")

    def count(self) -> tuple[int, int]:
        """The rows up to the last that is not empty, and all of them."""
        filled = total = 0
        for _, lines in self._batches():
            filled = next((total + n for n in range(len(lines), 0, -1) if _is_row(lines[n - 1])), filled)
            total += len(lines)
        return filled, total

    def read(self, columns: Sequence[int], kinds: Sequence[type]) -> list[np.ndarray]:
        if not (chunks := list(self.chunks(columns, kinds))):
            raise self.error("has no rows of numbers. Check the path")
        return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]

    def chunks(self, columns: Sequence[int], kinds: Sequence[type]) -> Iterator[list[np.ndarray]]:
        """Those columns, many rows at a time, each as str, float or int. Ints with a point come as floats."""
        for first_line, lines in self._batches():
            for attempt in (kinds, [float if kind is int else kind for kind in kinds]):
                with suppress(ValueError):
                    values = self._parse_quickly(lines, columns, attempt)
                    break
            else:
                values = self._parse(first_line, lines, columns, kinds)
            yield values

    def _parse_quickly(
        self, lines: list[str], columns: Sequence[int], kinds: Sequence[type]
    ) -> list[np.ndarray]:
        """Regular rows, in C. Reading every column makes it fail on a row of another width."""
        if not _is_row(lines[0]):
            raise ValueError
        if lines[0][0] in "([":
            lines = list(map(_bare, lines))
        if str not in kinds:
            text = "\n".join(lines).replace("True", "1").replace("False", "0")
            lines = (text if self._delimiter == "," else text.replace(",", ".")).split("\n")
        types = {column: _DTYPES[kind] for column, kind in zip(columns, kinds, strict=True)}
        dtype = np.dtype([(f"c{i}", types.get(i, "U1")) for i in range(len(self.first_row))])
        with warnings.catch_warnings():
            warnings.simplefilter("error", DeprecationWarning)  # before 2.3, NumPy cuts 0.5 to an int's 0
            rows = np.loadtxt(lines, dtype, comments=None, delimiter=self._delimiter, quotechar='"', ndmin=1)
        if len(rows) != len(lines):  # a stray quote has joined two
            raise ValueError
        return [rows[f"c{column}"] for column in columns]

    def _parse(
        self, first_line: int, lines: list[str], columns: Sequence[int], kinds: Sequence[type]
    ) -> list[np.ndarray]:
        rows, width = [], max(len(self.names), len(self.first_row))
        for line in lines:
            cells = self._cells(line) if _is_row(line) else [""] * width
            try:
                if any(cells[width:]):
                    raise ValueError
                rows.append(
                    [_value(cells[column], kind) for column, kind in zip(columns, kinds, strict=True)]
                )
            except (ValueError, IndexError):
                number = next(n for n, text in self._lines() if n >= first_line and text == line)
                raise self.error(
                    f"has {line.strip()[:80]!r} on line {number}, not a full row of numbers. Correct it"
                ) from None
        return [
            np.array(values, None if kind is int else _DTYPES[kind])
            for values, kind in zip(zip(*rows, strict=True), kinds, strict=True)
        ]

    def _cells(self, line: str) -> list[str]:
        return _split(line, self._delimiter)

    def _batches(self) -> Iterator[tuple[int, list[str]]]:
        """The rows below the header, each batch with the number of its first line."""
        number = 1
        for lines in self._blocks():
            below = lines[max(self._first_line - number, 0) :]
            if rows := [line for line in below if _is_row(line) or self._is_gap(line)]:
                yield max(number, self._first_line), rows
            number += len(lines)

    def _lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(itertools.chain.from_iterable(self._blocks()), 1)

    def _blocks(self) -> Iterator[list[str]]:
        # Numbers are ASCII, so a stray byte in a comment or a title does no harm.
        with self.path.open(encoding="utf-8-sig", errors="replace") as file:
            while text := file.read(_CHUNK_BYTES):
                lines = (text + file.readline(_MAX_LINE + 1)).removesuffix("\n").split("\n")
                if "\0" in text:
                    raise self.error("is not UTF-8 text. Check the path, or save it as UTF-8")
                if max(map(len, lines)) > _MAX_LINE:
                    raise self.error(f"has a line of over {_MAX_LINE:,} characters. Check the path")
                yield lines


def _is_row(line: str) -> bool:
    start = line.lstrip(_FILLER)
    return bool(start) and (start[0] != "#" or bool(_SPREADSHEET_ERROR.match(start)))


def _bare(line: str) -> str:
    """Without the brackets around `(203, 99, 0)`."""
    text = line.strip()
    if text.startswith('"(') and text.find('"', 1) == len(text) - 1:  # all in one cell
        text = text[1:-1]
    return text[1:].rstrip(",")[:-1] if text[:1] + text.rstrip(",")[-1:] in ("()", "[]") else line


def _split(line: str, delimiter: str | None) -> list[str]:
    line = _bare(line) if delimiter else " ".join(_bare(line).split())
    cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True), [])
    # A spreadsheet that opens `(203, 99, 0)` leaves the brackets in the cells.
    return [inner if _NUMBER.fullmatch(inner := cell.strip(" ()")) else cell.strip() for cell in cells]


def _share_of_numbers(line: str, delimiter: str | None) -> float:
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in _split(line, delimiter) if cell]
    return sum(numbers) / len(numbers) if sum(numbers) >= 2 else 0


def _value(cell: str, kind: type) -> str | float:
    if kind is str:
        return cell
    if cell.lower() in ("", "na", "n/a"):
        return np.nan
    if not _NUMBER.fullmatch(cell):
        raise ValueError
    if cell.lower() in ("true", "false"):
        return int(cell.lower() == "true")
    if kind is int and re.fullmatch(r"[-+]?\d{1,19}", cell):
        return int(cell)
    return float(cell.replace(",", "."))  # a comma that is left in a cell is a decimal one
