"""Covariate terms. Each adds to a parameter on its transformed scale.

A term is a ``basis``, which depends on the data alone, and an ``effect`` of that basis and the
coefficients, which is one of the population's graphs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from nlme_pymc.data.cells import label, listing
from nlme_pymc.data.records import Data
from nlme_pymc.model.graph import EffectGraph, additive_effect, proportional_effect
from nlme_pymc.model.parameters import constant
from nlme_pymc.model.snapshot import Snapshot

MAX_LEVELS = 100


@dataclass(frozen=True)
class Term(ABC):
    """``name`` is that of the coefficient, where the usual one will not do."""

    column: str
    ref: Any = None
    fill: Any = field(default=None, kw_only=True)
    shared: str | None = field(default=None, kw_only=True)
    at: str | None = field(default=None, kw_only=True)
    name: str | None = field(default=None, kw_only=True)

    form: ClassVar[str]
    effect: ClassVar[EffectGraph] = additive_effect

    @abstractmethod
    def resolve(self, data: Data) -> Self:
        """The term with whatever it left open taken from the data."""

    @abstractmethod
    def _basis(self, data: Data) -> np.ndarray: ...

    @abstractmethod
    def extremes(self, data: Data) -> dict[str, int]:
        """The values at which to show the effect, each as text and a subject that has it."""

    def shown_values(self, data: Data) -> dict[str, Any]:
        """The column's values at `extremes`."""
        values = self.subject_values(data)
        return {text: values[subject] for text, subject in self.extremes(data).items()}

    def basis(self, data: Data) -> np.ndarray:
        """One row for each record and one column for each coefficient; missing values are NaN."""
        return self._reduced(self._basis(data), data)

    def frozen(self) -> Self:
        """The term with any function of the user's held as it is now."""
        return self

    def is_named_by(self, other: "Term") -> bool:
        """Whether ``other`` has this form, and agrees in every option that it sets."""
        return type(other) is type(self) and all(
            getattr(other, f.name) in (f.default, getattr(self, f.name))
            for f in fields(self)
            if f.compare
        )

    def is_repeated_by(self, other: "Term") -> bool:
        """Whether the data could never tell the two apart on one parameter."""
        alike = all(
            getattr(self, k) == getattr(other, k) for k in ("form", "column", "at", "shared")
        )
        # A knot, a function or a grouping can make another basis of the same form.
        return alike and (self == other or self.form in ("linear", "power", "proportional"))

    def spans(self, other: "Term", data: Data) -> bool:
        """Whether the two allow the same effects, beside a free intercept."""
        if not (self.is_linear and other.is_linear):
            return False
        bases = [term.basis(data) for term in (self, other)]
        known = np.isfinite(np.hstack(bases)).all(axis=1)
        centred = [(x[known] - x[known].mean(axis=0)) / (x[known].std() or 1.0) for x in bases]
        return (
            len({np.linalg.matrix_rank(x, rtol=1e-9) for x in (*centred, np.hstack(centred))}) == 1
        )

    def varies(self, data: Data) -> bool:
        """Whether the effect changes within any subject."""
        return self.at is None and data.varies(self.column)

    def subject_values(self, data: Data) -> np.ndarray:
        return np.asarray(data.column(self.column).to_numpy()[data.first_records])

    @property
    def reference_value(self) -> Any:
        """A value of the column at which the effect is nil."""
        return self.ref

    def value_at(self, basis: float) -> float:
        """The covariate's value, or a level's probability, where that follows from one basis."""
        return np.nan

    def _reduced(self, values: np.ndarray, data: Data) -> np.ndarray:
        if self.at is None:
            return values
        if self.at not in ("baseline", "mean"):
            raise ValueError(
                f"A changing covariate is taken at 'baseline' or 'mean', not {self.at!r}."
            )
        observed = pd.DataFrame(values[data.records.observed]).groupby(
            data.observations.subject.to_numpy()
        )
        reduced = (
            values[data.first_records] if self.at == "baseline" else observed.mean().to_numpy()
        )
        return np.asarray(reduced[data.records.subject])

    @abstractmethod
    def describe(self, coefficients: list[str]) -> str: ...

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What tells the coefficients' names apart."""
        return ("",)

    @property
    def is_linear(self) -> bool:
        return self.effect is additive_effect

    def stem(self, parameter: str) -> str:
        return self.name or f"beta_{self.shared or f'{parameter}_{self.column}'}"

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


def listed(terms: Any) -> list[Any]:
    """One term or column, or several, as a list."""
    return [terms] if isinstance(terms, Term | str) else list(terms)


@dataclass(frozen=True)
class Continuous(Term):
    def __post_init__(self) -> None:
        if self.ref is not None:
            object.__setattr__(self, "ref", constant(self.ref, f"ref of {self.column}"))
        if self.fill not in (None, "ref"):
            fill = constant(self.fill, f"fill of {self.column}, unless it is 'ref',")
            object.__setattr__(self, "fill", fill)

    def resolve(self, data: Data) -> Self:
        if self.ref is not None:
            return self
        values = data.numeric(self.column)
        self._require_values(values)
        medians = pd.Series(values).groupby(data.records.subject.to_numpy()).median()
        return replace(self, ref=float(medians.median()))

    def subject_values(self, data: Data) -> np.ndarray:
        return np.asarray(
            self._reduced(data.numeric(self.column)[:, None], data)[data.first_records, 0]
        )

    def extremes(self, data: Data) -> dict[str, int]:
        """The 5th and 95th percentiles over subjects, rounded outwards to observed values."""
        values = self.subject_values(data)
        order = np.argsort(values)[: np.isfinite(values).sum()]
        ends = order[[int(0.05 * (len(order) - 1)), int(np.ceil(0.95 * (len(order) - 1)))]]
        return {f"{values[k]:.4g} ({name})": k for name, k in zip(("5th", "95th"), ends)}

    def _basis(self, data: Data) -> np.ndarray:
        values = self._filled(data.numeric(self.column)).astype(float)
        with np.errstate(all="ignore"):
            basis = np.column_stack(self._columns(values))
        if (bad := ~np.isfinite(basis).all(axis=1) & ~np.isnan(values)).any():
            raise ValueError(
                f"{self.form}({self.column!r}) is undefined for subject {data.labels_where(bad)}, "
                f"where {self.column} is {values[bad][0]:g} and ref is {self.ref:g}. "
                "Choose another ref or form, such as nl.linear. If the value is a code for a missing "
                "one, empty those cells and give the term fill=."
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

    def value_at(self, basis: float) -> float:
        return float(self.ref + basis)

    def describe(self, coefficients: list[str]) -> str:
        return f"{coefficients[0]} * ({self.column} - {self._ref_text})"


@dataclass(frozen=True)
class Power(Continuous):
    form = "power"

    def value_at(self, basis: float) -> float:
        return float(self.ref * np.exp(basis))

    def _columns(self, values: np.ndarray) -> list[np.ndarray]:
        return [np.log(np.maximum(values, 0) / max(self.ref, 0))]

    def describe(self, coefficients: list[str]) -> str:
        return f"{coefficients[0]} * log({self.column} / {self._ref_text})"


@dataclass(frozen=True)
class Proportional(Continuous):
    form = "proportional"
    effect = proportional_effect

    def describe(self, coefficients: list[str]) -> str:
        return f"log(1 + {coefficients[0]} * ({self.column} - {self._ref_text}))"


@dataclass(frozen=True)
class HockeyStick(Continuous):
    form = "hockey_stick"

    @property
    def suffixes(self) -> tuple[str, ...]:
        return "_below", "_above"

    def _columns(self, values: np.ndarray) -> list[np.ndarray]:
        return [np.minimum(values - self.ref, 0), np.maximum(values - self.ref, 0)]

    def describe(self, coefficients: list[str]) -> str:
        gap = f"{self.column} - {self._ref_text}"
        slopes = f"{coefficients[0]} * min({gap}, 0) + {coefficients[1]} * max({gap}, 0)"
        return slopes if self.is_linear else f"log(1 + {slopes})"


@dataclass(frozen=True)
class ProportionalHockeyStick(HockeyStick, Proportional):
    form = "proportional_hockey_stick"


@dataclass(frozen=True)
class Transformed(Continuous):
    function: Callable[[np.ndarray], np.ndarray] = field(kw_only=True)
    snapshot: Any = field(default=None, compare=False, repr=False)

    form = "transformed"

    def frozen(self) -> Self:
        return replace(self, snapshot=self.snapshot or Snapshot(self.function))

    def resolve(self, data: Data) -> Self:
        return super().resolve(data).frozen()

    def _columns(self, values: np.ndarray) -> list[np.ndarray]:
        mapped = np.asarray(self.frozen().snapshot(np.append(values, self.ref)), dtype=float)
        return [np.where(np.isnan(values), np.nan, mapped[:-1] - mapped[-1])]

    def describe(self, coefficients: list[str]) -> str:
        name = getattr(self.function, "__name__", "f").replace("<lambda>", "f")
        return f"{coefficients[0]} * ({name}({self.column}) - {name}({self._ref_text}))"


@dataclass(frozen=True)
class Categorical(Term):
    """``groups`` pairs levels of the data with the level that stands for them."""

    levels: tuple[str, ...] | None = None
    groups: tuple[tuple[str, str], ...] = ()
    ordered: bool = False

    form = "categorical"

    def __post_init__(self) -> None:
        for name in ("ref", "fill"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, label(getattr(self, name)))

    def _labels(self, data: Data) -> np.ndarray:
        codes, cells = pd.factorize(data.column(self.column), sort=True)
        labels = [dict(self.groups).get(level, level) for level in map(label, cells)]
        return np.asarray(np.array([*labels, None], dtype=object)[codes])

    def resolve(self, data: Data) -> Self:
        if self.levels is not None:
            return self
        labels = self._labels(data)
        self._require_values(labels)
        order = np.unique(pd.factorize(data.column(self.column), sort=True)[0], return_index=True)
        levels = list(dict.fromkeys(level for level in labels[order[1]] if level is not None))
        named = list(dict.fromkeys(name for _, name in self.groups if name in levels))
        if self.groups and not named:
            raise ValueError(f"groups= has none of {self.column}'s levels: {listing(levels)}.")
        levels = named + [level for level in levels if level not in named]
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
    def reference_value(self) -> Any:
        return next((level for level, group in self.groups if group == self.ref), self.ref)

    @property
    def contrasts(self) -> list[str]:
        return [level for level in self.levels or () if level != self.ref]

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(f"_{level}" for level in self.contrasts)

    def extremes(self, data: Data) -> dict[str, int]:
        labels = list(self._labels(data)[data.first_records])
        return {
            level: labels.index(level)
            for level in self.levels or ()
            if level in labels and level != self.ref
        }

    def value_at(self, basis: float) -> float:
        return float(np.clip(abs(basis), 0, 1))

    def _basis(self, data: Data) -> np.ndarray:
        labels = pd.Series(self._filled(self._labels(data)), dtype=object)
        absent = labels.isna().to_numpy()
        if (new := ~labels.isin(self.levels or ()).to_numpy() & ~absent).any():
            raise ValueError(
                f"{self.column} is {labels[new].iloc[0]!r} for subject {data.labels_where(new)}, "
                f"but the model knows only the levels {listing(self.levels or ())}."
            )
        levels = pd.Index(self.levels or ())
        own, contrasts = levels.get_indexer(labels)[:, None], levels.get_indexer(self.contrasts)
        indicators = own == contrasts
        if self.ordered:
            indicators = np.where(
                contrasts > levels.get_loc(self.ref), own >= contrasts, own <= contrasts
            )
        return np.where(absent[:, None], np.nan, indicators.astype(float))

    def describe(self, coefficients: list[str]) -> str:
        if self.levels is None:
            return f"{coefficients[0]}_<level> * [{self.column} = <level>]"
        pairs = zip(coefficients, self.contrasts, strict=True)
        sign = "reaches" if self.ordered else "="
        return (
            " + ".join(f"{name} * [{self.column} {sign} {level}]" for name, level in pairs) or "0"
        )
