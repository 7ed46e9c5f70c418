"""A class that nobody observed: its term, and its levels' shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import special

from nlme_pymc.data.records import Data
from nlme_pymc.model.terms import Term

MAX_CLASSES = 10


@dataclass(frozen=True)
class Latent(Term):
    """Its basis is that of the first level. A population puts its subjects in the others."""

    levels: int = field(default=2, kw_only=True)

    form = "latent"

    def __post_init__(self) -> None:
        if not isinstance(self.levels, int | np.integer) or not 2 <= self.levels <= MAX_CLASSES:
            raise ValueError(
                f"levels= is the number of classes, from 2 to {MAX_CLASSES}, not {self.levels!r}."
            )

    def resolve(self, data: Data) -> Self:
        return self

    def varies(self, data: Data) -> bool:
        return False

    def _basis(self, data: Data) -> np.ndarray:
        return np.zeros((len(data.records), self.levels - 1))

    def extremes(self, data: Data) -> dict[str, int]:
        return {}

    def shown_values(self, data: Data) -> dict[str, int]:
        return {str(level): level for level in range(2, self.levels + 1)}

    @property
    def reference_value(self) -> int:
        return 1

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(f"_{level}" for level in range(2, self.levels + 1))

    @property
    def share_names(self) -> list[str]:
        return [f"share_{self.column}{suffix}" for suffix in self.suffixes]

    def shares(self, given: Mapping[str, float]) -> dict[str, float]:
        """The levels with no ``given`` share, the first among them, divide the rest evenly."""
        known = [given[name] for name in self.share_names if name in given]
        if sum(known) >= 1 or min(known, default=1) <= 0:
            raise ValueError(
                f"{', '.join(self.share_names)} must be positive, and leave some of 1 for level 1."
            )
        even = (1 - sum(known)) / (self.levels - len(known))
        return {name: given.get(name, even) for name in self.share_names}

    def describe(self, coefficients: list[str]) -> str:
        levels = enumerate(coefficients, start=2)
        return " + ".join(f"{name} * [{self.column} = {level}]" for level, name in levels)


@dataclass(frozen=True)
class Shares:
    """``places`` are those in theta of the shares from level 2 on. A ``free`` one is there as its log
    odds against level 1, and a fixed one as itself. The free ones divide what the fixed ones leave."""

    places: np.ndarray
    free: np.ndarray

    def of_levels(self, theta: np.ndarray) -> np.ndarray:
        """Every level's share, over any leading axes."""
        own = np.insert(theta[..., self.places], 0, 0.0, axis=-1)
        free = np.insert(self.free, 0, True)
        rest = 1 - own[..., ~free].sum(axis=-1, keepdims=True)
        own[..., free] = rest * special.softmax(own[..., free], axis=-1)
        return own

    def natural(self, theta: np.ndarray) -> np.ndarray:
        values = theta.copy()
        values[..., self.places] = self.of_levels(theta)[..., 1:]
        return values

    def from_natural(self, values: np.ndarray) -> np.ndarray:
        theta, first = values.copy(), 1 - values[self.places].sum()
        theta[self.places[self.free]] = np.log(values[self.places[self.free]] / first)
        return theta

    def derivatives(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the negative Hessian of each level's log share, in the free places."""
        free = np.insert(self.free, 0, True)
        parts = special.softmax(np.insert(theta[self.places[self.free]], 0, 0.0))[1:]
        gradients = (np.eye(len(free))[:, free][:, 1:] - parts) * free[:, None]
        return gradients, free[:, None, None] * (np.diag(parts) - np.outer(parts, parts))
