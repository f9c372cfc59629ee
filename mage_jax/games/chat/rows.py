"""Reads a chat task's rows, and gathers them into the groups that make its meta-episodes."""

import csv
import importlib.util
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mage_jax.errors import UserError

_LONGEST_CELL = 2**27  # In characters. The csv module would stop at 131,072.


class Row(NamedTuple):
    """`number` counts from 1. In a text file it is the line on which the row starts."""

    number: int
    fields: Mapping[str, Any]


def read_rows(data: Path | Iterable[Any], name: str) -> list[Row]:
    """The rows of a file or an iterable, which errors call `name`."""
    try:
        rows = list(_read_file(data) if isinstance(data, Path) else enumerate(data, start=1))
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    for number, fields in rows:
        if not isinstance(fields, Mapping):
            raise UserError(f"Row {number} of {name} must be an object, not {fields!r:.60}.")
    return list(map(Row._make, rows))


def group_rows(rows: Iterable[Row], column: str, name: str) -> dict[str, list[Row]]:
    """The rows by their value in `column`, in order. With no column, each distinct row is alone."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if not column:
            groups.setdefault(json.dumps(dict(row.fields), sort_keys=True, default=str), [row])
            continue
        value = row.fields.get(column)
        if value is None or value != value or not (key := str(value).strip()):  # NaN is unequal.
            columns = ", ".join(map(repr, row.fields))
            raise UserError(
                f"Row {row.number} of {name} has no value for '{column}', which is the task's"
                f" group_by. Its columns are {columns:.200}."
            )
        groups.setdefault(unicodedata.normalize("NFC", key), []).append(row)
    return groups


def _read_file(path: Path) -> Iterator[tuple[int, Any]]:
    readers = {".jsonl": _json_lines, ".ndjson": _json_lines, ".csv": _table, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise UserError(f"{path} must be a .jsonl, .csv or .parquet file.")
    return readers[path.suffix.lower()](path)


def _json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield from [(number, json.loads(line))] if line.strip() else ()
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it is nested too deeply or too long")
                raise UserError(f"Row {number} of {path} is not JSON: {cause}.") from error


def _table(path: Path) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(_LONGEST_CELL)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, strict=True, skipinitialspace=True)
        columns, number = list[str](), 1
        try:
            for cells in reader:
                if not any(map(str.strip, cells)):
                    pass
                elif not columns:
                    columns = _read_header(cells, path)
                elif len(cells) != len(columns):
                    raise csv.Error(f"it has {len(cells)} cells, and the header {len(columns)}")
                else:
                    yield number, {name: x for name, x in zip(columns, cells, strict=True) if name}
                number = reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"Row {number} of {path} is not CSV: {error}.") from error


def _read_header(cells: list[str], path: Path) -> list[str]:
    columns = [cell.strip() for cell in cells]
    if len(columns) == 1 and {";", "\t"} & set(columns[0]):
        raise UserError(f"The columns of {path} must be separated by commas.")
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise UserError(f"{path} has two columns called '{twice[0]}'.")
    return columns


def _parquet(path: Path) -> Iterator[tuple[int, Any]]:
    if not importlib.util.find_spec("pyarrow"):
        raise UserError("A Parquet file needs an extra: pip install 'mage-jax[parquet]'")
    import pyarrow.parquet

    try:
        return enumerate(pyarrow.parquet.read_table(path).to_pylist(), start=1)
    except pyarrow.ArrowInvalid as error:
        raise UserError(f"{path} is not a Parquet file: {error}") from error
