"""Read a file of records."""

import os
from typing import Any

import pandas as pd

from nlme_pymc.data.records import Data


def read_data(path: str | os.PathLike[str], *, encoding: str = "utf-8-sig", **options: Any) -> Data:
    """Read comma-separated records. The other options are those of :class:`Data`."""
    table = pd.read_csv(
        path, header=None, dtype=str, na_filter=False, skip_blank_lines=False, encoding=encoding
    )
    table.index = pd.RangeIndex(1, len(table) + 1, name="line")
    table = table[(table != "").any(axis=1)]
    return Data(table.iloc[1:].set_axis(list(table.iloc[0]), axis=1), **options)
