"""Covariate terms. Each adds to a parameter on its transformed scale.

A term is a ``basis``, which depends on the data alone, and an ``effect`` of that basis and the
coefficients. The effect is written once, for tensors and arrays alike: ``to_pymc`` makes a graph of
it, and the engine differentiates it for its design matrices.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import label, listing
from nlme_pymc.data.records import Data
from nlme_pymc.model.parameters import number

MAX_LEVELS = 100


@dataclass(frozen=True)
class Term(ABC):
    column: str
    ref: Any = None
    fill: Any = field(default=None, kw_only=True)
    shared: str | None = field(default=None, kw_only=True)

    form: ClassVar[str]
    is_linear: ClassVar[bool] = True

    @abstractmethod
    def resolve(self, data: Data) -> Self:
        """The term with whatever it left open taken from the data."""

    @abstractmethod
    def basis(self, data: Data) -> np.ndarray:
        """One row for each record and one column for each coefficient; missing values are NaN."""

    @abstractmethod
    def describe(self, coefficients: list[str]) -> str: ...

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What tells the coefficients' names apart."""
        return ("",)

    def effect(self, basis: Any, coefficients: Any) -> Any:
        return basis @ coefficients

    def stem(self, parameter: str) -> str:
        return f"beta_{self.shared or f'{parameter}_{self.column}'}"

    def coefficient_names(self, parameter: str) -> list[str]:
        return [self.stem(parameter) + suffix for suffix in self.suffixes]

    def complete_basis(self, data: Data) -> np.ndarray:
        basis = self.basis(data)
        if (absent := np.isnan(basis).any(axis=1)).any():
            raise ValueError(
                f"{self.column} is missing for subject {data.labels_where(absent)}. Say how to "
                "fill it, with fill='ref' or fill=<value> in the term, or leave these subjects out."
            )
        return basis

    def _filled(self, values: np.ndarray) -> np.ndarray:
        if self.fill is None:
            return values
        return np.where(pd.isna(values), self.ref if self.fill == "ref" else self.fill, values)

    def _require_values(self, values: np.ndarray) -> None:
        if pd.isna(values).all():
            raise ValueError(f"{self.column} is missing for every subject. Leave it out.")


@dataclass(frozen=True)
class Continuous(Term):
    def __post_init__(self) -> None:
        if self.ref is not None:
            number(self.ref, f"ref of {self.column}")
        if self.fill not in (None, "ref"):
            number(self.fill, f"fill of {self.column}, unless it is 'ref',")

    def resolve(self, data: Data) -> Self:
        if self.ref is not None:
            return self
        values = data.numeric(self.column)
        self._require_values(values)
        medians = pd.Series(values).groupby(data.records.subject.to_numpy()).median()
        return replace(self, ref=float(medians.median()))

    def basis(self, data: Data) -> np.ndarray:
        values = self._filled(data.numeric(self.column)).astype(float)
        with np.errstate(all="ignore"):
            basis = np.column_stack(self._columns(values))
        if (bad := ~np.isfinite(basis).all(axis=1) & ~np.isnan(values)).any():
            raise ValueError(
                f"{self.form}({self.column!r}) is undefined for subject {data.labels_where(bad)}, "
                f"where {self.column} is {values[bad][0]:g} and ref is {self.ref:g}. "
                "Use nl.linear, or declare the value with missing=[...]."
            )
        return basis

    def _columns(self, values: np.ndarray) -> list[np.ndarray]:
        return [values - self.ref]

    @property
    def _ref_text(self) -> str:
        return "median" if self.ref is None else f"{self.ref:g}"


@dataclass(frozen=True)
class Linear(Continuous):
    form = "linear"

    def describe(self, coefficients: list[str]) -> str:
        return f"{coefficients[0]} * ({self.column} - {self._ref_text})"


@dataclass(frozen=True)
class Power(Continuous):
    form = "power"

    def _columns(self, values: np.ndarray) -> list[np.ndarray]:
        return [np.log(np.maximum(values, 0) / max(self.ref, 0))]

    def describe(self, coefficients: list[str]) -> str:
        return f"{coefficients[0]} * log({self.column} / {self._ref_text})"


@dataclass(frozen=True)
class Categorical(Term):
    levels: tuple[str, ...] | None = None

    form = "categorical"

    def __post_init__(self) -> None:
        for name in ("ref", "fill"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, label(getattr(self, name)))

    def _labels(self, data: Data) -> np.ndarray:
        codes, cells = pd.factorize(data.column(self.column), sort=True)
        return np.asarray(np.array([*map(label, cells), None], dtype=object)[codes])

    def resolve(self, data: Data) -> Self:
        if self.levels is not None:
            return self
        labels = self._labels(data)
        self._require_values(labels)
        order = np.unique(pd.factorize(data.column(self.column), sort=True)[0], return_index=True)
        levels = list(dict.fromkeys(level for level in labels[order[1]] if level is not None))
        if self.fill not in (None, "ref", *levels):
            levels.append(self.fill)
        if len(levels) > MAX_LEVELS:
            raise ValueError(
                f"{self.column} has {len(levels)} levels, past the limit of {MAX_LEVELS}. "
                "If it is a measurement, use nl.linear or nl.power; if not, group its levels."
            )
        pairs = pd.DataFrame({"subject": data.records.subject.to_numpy(), "level": labels})
        counts = pairs.drop_duplicates().level.value_counts().reindex(levels)
        ref = str(counts.idxmax()) if self.ref is None else self.ref
        if ref not in levels:
            raise ValueError(f"ref={ref!r} is not a level of {self.column}: {listing(levels)}.")
        return replace(self, ref=ref, levels=tuple(levels))

    @property
    def contrasts(self) -> list[str]:
        return [level for level in self.levels or () if level != self.ref]

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(f"_{level}" for level in self.contrasts)

    def basis(self, data: Data) -> np.ndarray:
        labels = pd.Series(self._filled(self._labels(data)), dtype=object)
        absent = labels.isna().to_numpy()
        if (new := ~labels.isin(self.levels or ()).to_numpy() & ~absent).any():
            raise ValueError(
                f"{self.column} is {labels[new].iloc[0]!r} for subject {data.labels_where(new)}, "
                f"but the model knows only the levels {listing(self.levels or ())}."
            )
        indicators = labels.to_numpy()[:, None] == np.array(self.contrasts, dtype=object)
        return np.where(absent[:, None], np.nan, indicators.astype(float))

    def describe(self, coefficients: list[str]) -> str:
        if self.levels is None:
            return f"{coefficients[0]}_<level> * [{self.column} = <level>]"
        pairs = zip(coefficients, self.contrasts, strict=True)
        return " + ".join(f"{name} * [{self.column} = {level}]" for name, level in pairs) or "0"


def power(column: str, ref: float | None = None, **options: Any) -> Term:
    """``beta * log(column / ref)``: a power law on a log-normal parameter.

    Parameters
    ----------
    ref
        The value at which the effect is nil. The default is the median over subjects.
    fill
        What stands for a missing value: ``"ref"`` or a number. Without it, missing is an error.
    shared
        A name for the coefficient, ``beta_<shared>``, which all terms with that name share.
    """
    return Power(column, ref, **options)


def linear(column: str, ref: float | None = None, **options: Any) -> Term:
    """``beta * (column - ref)``: exponential on a log-normal parameter. Options as in `power`."""
    return Linear(column, ref, **options)


def categorical(column: str, ref: Any = None, **options: Any) -> Term:
    """A coefficient for each level but ``ref``, by default the commonest. See `power`."""
    return Categorical(column, ref, **options)
