"""The named columns of a CSV file, a Parquet file or a DataFrame. A file's rows are numbered as in a spreadsheet."""

import csv
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tianshou_ext.errors import UsageError, require, unknown

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50
_SAMPLE_ROWS = 5000
EMPTY = ("", "NaN", "nan", "NA", "N/A", "#N/A", "NULL", "null")
"""Not "None" or "none", which may well be a category."""


def table_of(source: object, names: Sequence[str], texts: Sequence[str], decimal: str | None) -> pd.DataFrame:
    """Its index is the row's number in a message. A CSV file's columns `texts` are not read as numbers."""
    if isinstance(source, pd.DataFrame):
        return _of_frame(source, names)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"Logs come from a CSV file, a Parquet file or a DataFrame, not {type(source).__name__}.")
    path = Path(source)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UsageError(f'{path} is a workbook. Save its sheet as "CSV UTF-8".')
    try:
        if path.suffix.lower() != ".parquet":
            return _of_csv(path, names, texts, decimal)
        require("pyarrow", "parquet")
        with path.open("rb") as file:
            return _of_frame(pd.read_parquet(file), names)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except UsageError:
        raise
    except (ValueError, csv.Error) as error:
        raise UsageError(f"{path} is not a table: {str(error).strip()}") from error


def _places(header: Sequence[object], names: Sequence[str]) -> list[int]:
    header = [str(cell).strip() for cell in header]
    for name in names:
        if name not in header:
            raise unknown("column", name, [str(cell) for cell in header])
        if header.count(name) > 1:
            raise UsageError(f"The logs have two columns called {name!r}. Rename one.")
    return [header.index(name) for name in names]


def _of_frame(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    in_index = [name for name in frame.index.names if name in names and name not in frame.columns]
    frame = frame.reset_index(in_index) if in_index else frame
    return frame.iloc[:, _places(list(frame.columns), names)].set_axis(list(names), axis=1).reset_index(drop=True)


def _of_csv(path: Path, names: Sequence[str], texts: Sequence[str], decimal: str | None) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(file, _SAMPLE_ROWS))
    tables = {separator: list(csv.reader(lines, delimiter=separator)) for separator in _SEPARATORS}
    headers = [
        (-len({cell.strip() for cell in row} & set(names)), -len(row), number, separator)
        for separator, rows in tables.items()
        for number, row in enumerate(rows[:_MOST_TITLE_ROWS])
    ]
    if not headers:
        raise UsageError(f"{path} is empty.")
    *_, titles, separator = min(headers)
    header, *rows = tables[separator][titles:]
    places = _places(header, names)
    numeric = [place for place, name in zip(places, names, strict=True) if name not in texts]
    cells = [row[place].strip() for row in rows for place in numeric if place < len(row)]
    with path.open(encoding="utf-8-sig") as file:
        for _ in itertools.islice(csv.reader(file, delimiter=separator), titles + 1):
            pass
        # One column more than the header has, so that a row with too many cells shows.
        frame = pd.read_csv(
            file,
            sep=separator,
            names=range(len(header) + 1),
            dtype={place: str for place in range(len(header) + 1) if place not in numeric},
            decimal=decimal or _decimal_mark(cells, separator, path),
            thousands=decimal and {".": ",", ",": "."}[decimal],
            keep_default_na=False,
            na_values=EMPTY,
            skip_blank_lines=False,
            skipinitialspace=True,
            float_precision="round_trip",
            low_memory=False,
        )
    overlong = frame[len(header)].notna().to_numpy() | (not isinstance(frame.index, pd.RangeIndex))
    if overlong.any():
        raise UsageError(
            f"Row {titles + 2 + overlong.argmax()} of {path} has more cells than the header. Put quotes around a cell "
            f"that holds {separator!r}."
        )
    frame.index += titles + 2
    return frame[places].set_axis(list(names), axis=1)


def _decimal_mark(cells: list[str], separator: str, path: Path) -> str:
    """A mark that always has three digits after it may as well separate thousands."""
    marked = {
        mark: [cell for cell in cells if re.fullmatch(rf"[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?", cell)] for mark in ",."
    }
    plain = [mark for mark, own in marked.items() if not all(re.fullmatch(r"[-+]?[1-9]\d{0,2}\D\d{3}", x) for x in own)]
    doubtful = marked[","] or (marked["."] if separator == ";" else [])
    if doubtful and not plain:
        raise UsageError(f'{doubtful[0]} in {path} may be a fraction or thousands. Give decimal="," or decimal=".".')
    return "," if plain == [","] else "."
