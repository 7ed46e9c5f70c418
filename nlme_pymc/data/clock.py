"""Clock times and dates, as hours since each subject's first record."""

import numpy as np
import pandas as pd

from nlme_pymc.data import cells

_CLOCK = r"^(?:(.*?)[ T]+)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?\s*([AaPp][Mm])?$"
_NUMERIC_DATE = r"^(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})$"
_NAMED_MONTHS = ("%d%b%Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
# NONMEM's names for the orders other than its default.
_ORDERS = {"DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}


def _in_order(parts: pd.DataFrame, order: str) -> pd.Series:
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    year = year.where(year > 99, year + np.where(year > 50, 1900, 2000))
    return pd.to_datetime(pd.DataFrame({"year": year, "month": month, "day": day}), errors="coerce")


def _days(text: pd.Series, name: str, order: str | None) -> pd.Series:
    """Day numbers, NaN where unreadable."""
    text = text.str.strip().str.replace(r"[ T]00:00:00$", "", regex=True)
    if (numbers := pd.to_numeric(text, errors="coerce")).between(-1e3, 1e6).all():
        return numbers
    parts = text.str.extract(_NUMERIC_DATE).astype(float)
    if parts[0].isna().all():
        readings = [pd.to_datetime(text, format=form, errors="coerce") for form in _NAMED_MONTHS]
    else:
        order = order or _ORDERS.get(name.upper()) or ("ymd" if (parts[0] > 31).any() else None)
        readings = [_in_order(parts, each) for each in ([order] if order else ["mdy", "dmy"])]
    best, *others = sorted(readings, key=lambda dates: dates.isna().sum())
    if any(other.notna().all() and (other != best).any() for other in others):
        raise ValueError(
            f"The dates in {name}, such as {text.iloc[0]!r}, could have the day or the month "
            "first. Pass date_order='dmy' or date_order='mdy'."
        )
    return (best - pd.Timestamp(0)) / pd.Timedelta(days=1)


def elapsed_hours(
    subject: pd.Series, time: pd.Series, date: pd.Series | None, order: str | None, *, wanted: bool
) -> pd.Series:
    """``time`` itself if it is plain numbers. ``wanted`` says that the user named the dates."""
    if order not in (None, "dmy", "mdy", "ymd", "ydm"):
        raise ValueError(f"date_order must be 'dmy', 'mdy', 'ymd' or 'ydm', not {order!r}.")
    if pd.api.types.is_timedelta64_dtype(time):
        return time / pd.Timedelta(hours=1)
    if date is None and not pd.Series(time.unique()).astype("str").str.contains("[:-]").any():
        return time
    who = cells.subject_labels(subject)[0]
    if pd.api.types.is_datetime64_any_dtype(time):
        return (time - time.groupby(who).transform("first")) / pd.Timedelta(hours=1)
    hours, is_text = cells.parse(time, ())
    parts = time[is_text].astype("str").str.strip().str.extract(_CLOCK)
    days = np.zeros(len(time))
    if parts[1].isna().all():
        if date is None or is_text.any():
            return time
        if not wanted:
            if np.nanmax(hours) > 24 or date.groupby(who).nunique().max() == 1:
                return time
            raise ValueError(
                f"{time.name} may be the hour of the day on each {date.name}, or the time elapsed. "
                f"Pass date={date.name!r} for the first, or date=False for the second."
            )
    hour, minute, second = (parts[k].astype(float) for k in (1, 2, 3))
    half = parts[4].str.upper()
    hour = hour.where(half.isna(), hour % 12 + 12 * (half == "PM"))
    hours[is_text] = hour + minute / 60 + second.fillna(0) / 3600
    cells.refuse(
        time, np.isnan(hours), f"{time.name} is not a time. Write it as 14:30, or in hours."
    )
    if parts[0].notna().any():
        date = pd.Series("", time.index, name=time.name, dtype="str")
        date[is_text] = parts[0].fillna("").to_numpy()
    if date is not None:
        codes, distinct = pd.factorize(date, use_na_sentinel=False)
        text = pd.Series([*map(cells.label, distinct)], dtype="str")
        days = _days(text, str(date.name), order).to_numpy()[codes]
        cells.refuse(date, np.isnan(days), f"{date.name} holds no date. Write it as 2024-03-25.")
    day_0, hour_0 = (pd.Series(x).groupby(who).transform("first").to_numpy() for x in (days, hours))
    return pd.Series(np.round(24 * (days - day_0) + hours - hour_0, 10), time.index, name=time.name)
