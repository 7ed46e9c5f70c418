"""Tell which of the data's columns an array in a user's graph stands for, so that new data bind."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import label
from nlme_pymc.data.records import Data
from nlme_pymc.model.columns import Baseline, Coded, Column, Listed, layout_of
from nlme_pymc.model.expressions import Expression, apply, compute, name, number, substitute
from nlme_pymc.model.terms import MAX_LEVELS

# What users do to a covariate in NumPy, besides centring and scaling it.
_TRANSFORMS = ("identity", "log", "sqr", "sqrt")


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    """To within single precision, in which a graph may hold its data."""
    return bool(np.allclose(first, second, rtol=2e-7, atol=2e-7 * abs(first).max()))


class Columns:
    """``values`` has each column that an expression has used, by record, and ``added`` says how to make
    those that the data lack."""

    def __init__(self, data: Data, taken: set[str]) -> None:
        self._data, self._taken = data, {*taken, *data.covariates, "t", "doses"}
        self.added: dict[str, Column] = {}
        self.values = {"t": data.records.time.to_numpy()}
        for column, cells in data.covariates.items():
            if pd.api.types.is_numeric_dtype(cells):
                self.values[str(column)] = cells.to_numpy(float)
        self._records = np.flatnonzero(data.records.observed)
        self._firsts = data.first_records[data.records.subject]

    def is_steady(self, column: str) -> bool:
        """Whether it has one value for each subject."""
        return np.array_equal(
            self.values[column], self.values[column][self._firsts], equal_nan=True
        )

    def standing_for(
        self, values: np.ndarray, rows: np.ndarray, title: str | None, *, steady: bool
    ) -> Expression:
        """An expression that has ``values`` at the observations ``rows``. It prefers the column called
        ``title``. A ``steady`` one must hold for each subject throughout."""
        values, records = values.astype(float), self._records[rows]
        if (
            np.array_equal(values, np.full_like(values, values[0]), equal_nan=True)
            and title not in self.values
        ):
            return number(values[0])
        if np.isnan(values).any():
            subject = self._data.subjects[
                self._data.records.subject.iloc[records[np.isnan(values)][0]]
            ]
            raise ValueError(
                f"{title or 'An array'} is missing for subject {subject}. Give it a value."
            )
        if np.isinf(values).any():
            # A column holds finite numbers only, so a bound that is absent on some rows takes two.
            infinite = values == (end := values[np.isinf(values)][0])
            marks = self.standing_for(infinite, rows, None, steady=steady)
            return apply(
                "switch",
                marks,
                end,
                self.standing_for(values[~infinite], rows[~infinite], title, steady=steady),
            )
        is_column = title in self.values and (not steady or self.is_steady(title))
        if title and is_column and _equal(values, self.values[title][records]):
            return name(title)
        if (values == values[0]).all():
            return number(values[0])
        columns = sorted(self.values, key=lambda column: column != title)
        usable = [column for column in columns if not steady or self.is_steady(column)]
        for expression in self._forms(values, records, usable):
            if _equal(values, compute(expression, self.values)[records]):
                return expression
        for column in columns:
            if column in self._data.covariates and not self.is_steady(column):
                for expression in self._forms(values, self._firsts[records], [column]):
                    if _equal(values, compute(expression, self.values)[self._firsts[records]]):
                        return self._at_baseline(expression, column)
        return self._coded(values, records, title, steady) or self._listed(values, records, title)

    def _forms(
        self, values: np.ndarray, records: np.ndarray, columns: list[str]
    ) -> Iterator[Expression]:
        """Guesses, the plainest first: a column, an indicator, a line in a transform, and a power."""
        yield from map(name, columns)
        if np.isin(values, (0, 1)).all():
            for column in columns:
                level = self.values[column][records[values.argmax()]]
                yield apply("convert_to_float64", apply("eq", name(column), level))
        low, high = records[values.argmin()], records[values.argmax()]
        # Two values lie on any line, and three on many.
        for transform in _TRANSFORMS[: None if len(np.unique(values)) > 3 else 1]:
            for column in columns:
                basis = apply(transform, name(column))
                first, last = compute(basis, {column: self.values[column][[low, high]]})
                if np.isfinite([first, last]).all() and first != last:
                    slope = float(f"{np.ptp(values) / (last - first):.12g}")
                    yield (basis - float(f"{first - values.min() / slope:.12g}")) * slope

        for column in columns if len(np.unique(values)) > 3 and values.min() > 0 else ():
            first, last = self.values[column][[low, high]]
            if min(first, last) > 0 and first != last:
                power = float(f"{np.log(values.max() / values.min()) / np.log(last / first):.12g}")
                yield apply("pow", name(column), power) * (values.min() / first**power)

    def _add(self, title: str, column: Column) -> Expression:
        while title in self._taken:
            title += "_"
        self._taken.add(title)
        self.added[title], self.values[title] = column, column.of(title, self._data)
        return name(title)

    def _at_baseline(self, expression: Expression, column: str) -> Expression:
        return substitute(
            expression, {name(column): self._add(f"{column}_baseline", Baseline(column))}
        )

    def _coded(
        self, values: np.ndarray, records: np.ndarray, title: str | None, steady: bool
    ) -> Expression | None:
        """As a function of a column with few levels, if it is one."""
        for column in sorted(self._data.covariates, key=lambda column: column != title):
            cells = self._data.covariates[column]
            few = min(MAX_LEVELS, len(np.unique(self._firsts[records])) // 2)
            if (cells.nunique() > few and column != title) or (
                steady and self._data.varies(column)
            ):
                continue
            groups = pd.Series(values).groupby(cells.to_numpy()[records], dropna=False)
            if (groups.nunique() == 1).all():
                codes = {label(level): value for level, value in groups.first().items()}
                marked = [level for level, value in codes.items() if value]
                suffix = marked[0] if len(marked) == 1 and codes[marked[0]] == 1 else "code"
                with suppress(ValueError):
                    return self._add(f"{column}_{suffix}", Coded(column, codes))
        return None

    def _listed(self, values: np.ndarray, records: np.ndarray, title: str | None) -> Expression:
        """Other records take the value of their subject's next row among these, or else its last."""
        column = pd.Series(values, records).reindex(range(len(self._firsts)))
        column = (
            column.groupby(self._firsts).bfill().groupby(self._firsts).ffill().fillna(values[0])
        )
        sources = [*map(str, self._data.covariates)]
        return self._add(
            title or "array", Listed((*sources,), layout_of(self._data, sources), column.to_numpy())
        )
