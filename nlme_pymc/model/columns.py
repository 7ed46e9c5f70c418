"""Columns that a model adds to its data, because it was written with values that they lack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import label, listing
from nlme_pymc.data.records import Data


@dataclass(frozen=True)
class Coded:
    """A number for each level of the column ``source``."""

    source: str
    codes: Mapping[str, float]

    def of(self, name: str, data: Data) -> np.ndarray:
        positions, cells = pd.factorize(data.column(self.source), use_na_sentinel=False)
        levels = [*map(label, cells)]
        if new := [level for level in levels if level not in self.codes]:
            raise ValueError(
                f"{self.source} is {new[0]!r} in these data, but the model knows only "
                f"{listing(self.codes)}."
            )
        return np.array([self.codes[level] for level in levels])[positions]


@dataclass(frozen=True)
class Baseline:
    """The column ``source`` at each subject's first record."""

    source: str

    def of(self, name: str, data: Data) -> np.ndarray:
        return np.asarray(data.numeric(self.source)[data.first_records][data.records.subject])


@dataclass(frozen=True, eq=False)
class Listed:
    """A number for each record of the one study that has this `layout_of` its ``sources``. It may
    have been computed from any of those columns."""

    sources: tuple[str, ...]
    layout: str
    values: np.ndarray

    def of(self, name: str, data: Data) -> np.ndarray:
        if (
            not set(self.sources) <= set(data.covariates)
            or layout_of(data, self.sources) != self.layout
        ):
            raise ValueError(
                f"The model's {name} follows from no column of the study that it was written for, "
                f"so other data must give it. Add a column {name!r}."
            )
        return self.values


type Column = Coded | Baseline | Listed


def layout_of(data: Data, columns: Sequence[str]) -> str:
    """A hash of the records' subjects, times and doses, and of these covariates."""
    table = data.covariates[[*columns]].assign(**{" subject": data.subjects[data.records.subject]})
    cells = "\0".join(label(cell) for _, column in table.items() for cell in column)
    return sha256(
        cells.encode() + data.records[["time", "amt"]].to_numpy("<f8").tobytes()
    ).hexdigest()


def with_columns(data: Data, columns: Mapping[str, Column]) -> Data:
    def is_stale(name: str, column: Column) -> bool:
        has_source = not isinstance(column, Listed) and column.source in data.covariates
        if name in data.covariates and has_source:
            return not np.array_equal(data.covariates[name], column.of(name, data))
        return name not in data.covariates

    added = {name: own.of(name, data) for name, own in columns.items() if is_stale(name, own)}
    return data.with_covariates(added) if added else data
