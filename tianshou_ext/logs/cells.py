"""One column of the logs as numbers, with NaN for an empty cell. Any other odd cell is refused by its row."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype, is_timedelta64_dtype
from pandas.tseries.api import guess_datetime_format

from tianshou_ext.errors import UsageError
from tianshou_ext.logs.files import EMPTY
from tianshou_ext.spaces.by_column import Labelled, Quantity

MOST_CHOICES = 100
_MOST_LEVELS = 16
_ROWS_PER_LEVEL = 20
"""An action that takes no more values than that, each this often on average, is a choice among them."""
_DATES_TRIED = 100
_FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LIKE_A_NUMBER = r"[-+(\u2212]?[$€£]?\s*[.,]?\d"
_NUMBER_HINT = 'Leave out units. If the file separates thousands, give decimal="." or decimal=",".'


def refuse(column: pd.Series, wrong: Any, why: str) -> None:
    """Names the first row that is `wrong`, if there is one."""
    if np.any(wrong := np.asarray(wrong)):
        place = wrong.argmax()
        raise UsageError(
            f"Row {column.index[place]} of the logs has {str(column.iloc[place])!r} as {column.name}, {why}"
        )


def texts(column: pd.Series) -> pd.Series:
    """As categories, so that each distinct text is handled once."""
    codes, distinct = pd.factorize(column)
    stripped = pd.Series([*map(str, distinct), ""]).str.strip()
    return pd.Series(pd.Categorical(stripped.mask(stripped.isin(EMPTY)))[codes], column.index, name=column.name)


def numbers(column: pd.Series) -> np.ndarray:
    if not is_numeric_dtype(column):
        written = texts(column).astype(object)
        flags = written.str.lower().map(_FLAGS) if written.notna().any() else np.nan
        values = pd.to_numeric(written, errors="coerce").fillna(flags)
        wrong = values.isna() & written.notna()
        # Under a decimal comma, one bad cell leaves all of its column as text.
        plainly = wrong & ~written.astype(str).str.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
        refuse(column, plainly if plainly.any() else wrong, f"which is no number. {_NUMBER_HINT}")
        column = values
    found = column.to_numpy(np.float64, na_value=np.nan)
    refuse(column, np.isinf(found), "which is not finite. Empty that cell.")
    return found


def _holds_text(column: pd.Series) -> bool:
    """A column that is mostly numbers has faulty cells, and is no category."""
    if is_numeric_dtype(column):
        return False
    counts = texts(column).value_counts()
    labels = counts.index.astype(str)
    numeric = labels.str.match(_LIKE_A_NUMBER) | labels.str.lower().isin(["true", "false"])
    is_declared = isinstance(column.dtype, pd.CategoricalDtype) and not is_numeric_dtype(column.dtype.categories)
    return is_declared or 2 * counts[numeric].sum() < counts.sum()


def values_and_space(column: pd.Series, is_action: bool, given: object) -> tuple[np.ndarray, Quantity | Labelled]:
    """A choice is its index. `given` is None, `(low, high)`, or a list of choices."""
    choices = list(given) if isinstance(given, list | range) else None
    if choices is not None and not 0 < len(set(choices)) == len(choices) <= MOST_CHOICES:
        raise UsageError(f"spaces must give {column.name} 1 to {MOST_CHOICES} different choices.")
    if any(isinstance(own, str) for own in choices or ()) or (given is None and _holds_text(column)):
        written = texts(column)
        labels = list(map(str, choices or written.cat.categories))
        if len(labels) > MOST_CHOICES:
            raise UsageError(f"{column.name} has {len(labels):,} different texts, and the limit is {MOST_CHOICES}.")
        return _chosen(column, written.cat.set_categories(labels).cat.codes.to_numpy(), written.notna(), labels)
    values = numbers(column)
    known = values[~np.isnan(values)]
    if not len(known):
        raise UsageError(f"The column {column.name} is empty.")
    if (
        given is None
        and is_action
        and 1 < len(levels := np.unique(known)) <= min(_MOST_LEVELS, len(known) / _ROWS_PER_LEVEL)
    ):
        choices = levels.tolist()
    if choices is not None:
        choices = [int(own) if float(own).is_integer() else float(own) for own in choices]
        found = _chosen(column, pd.Index(choices, dtype=float).get_indexer(values), ~np.isnan(values), choices)
        return found if is_action else (values, Quantity())
    if given is None:
        return values, Quantity(known.min(), known.max()) if is_action else Quantity()
    match given:
        case (int() | float() as low, int() | float() as high) if -np.inf < low <= high < np.inf:
            refuse(column, (values < low) | (values > high), f"which is outside {given}.")
            return values, Quantity(low, high) if is_action else Quantity()
    raise UsageError(f"spaces must give {column.name} a tuple (low, high) or a list of choices, not {given!r}.")


def _chosen(column: pd.Series, places: np.ndarray, filled: Any, labels: Sequence[Any]) -> tuple[np.ndarray, Labelled]:
    refuse(column, (places < 0) & filled, f"which is none of {labels}.")
    return np.where(places < 0, np.nan, places), Labelled(labels)


def readings_of_time(column: pd.Series, decimal: str | None) -> list[np.ndarray]:
    """As numbers in any unit. There are two where the dates may have the day or the month first."""
    if is_datetime64_any_dtype(column) or is_timedelta64_dtype(column):
        return [_seconds(column)]
    if is_numeric_dtype(column):
        return [numbers(column)]
    written = column.astype("string").str.strip().replace("", pd.NA)
    if written.isna().all():
        raise UsageError(f"The column {column.name} is empty.")
    first = written.dropna().iloc[0]
    with contextlib.suppress(ValueError):
        float(first.replace(",", "."))
        return [numbers(written.str.replace(",", "" if decimal == "." else "."))]
    forms = ["ISO8601"] if first[:4].isdigit() else _date_forms(written.dropna().iloc[:_DATES_TRIED])
    found = [pd.to_datetime(written, format=form, errors="coerce", utc=True) for form in forms]
    fewest = min(own.isna().sum() for own in found)
    found = [own for own in found if own.isna().sum() == fewest]
    refuse(column, found[0].isna() & written.notna(), "which is not understood. Write times as 2024-01-31 13:00:00.")
    return list(map(_seconds, found))


def _date_forms(dates: pd.Series) -> list[str]:
    """Those that read the most of these. One date may not show its form, as at 12 AM."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns where a date can only be read one way.
        forms = [guess_datetime_format(date, dayfirst=own) or "ISO8601" for own in (True, False) for date in dates]
    read = {
        form: pd.to_datetime(dates, format=form, errors="coerce", utc=True).count() for form in dict.fromkeys(forms)
    }
    return [form for form, count in read.items() if count == max(read.values())]


def _seconds(times: pd.Series) -> np.ndarray:
    return (times - times.min()).dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
