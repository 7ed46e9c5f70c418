"""What moves a subject's parameters from their typical values, laid over a study."""

from typing import NamedTuple

import numpy as np

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.terms import Term


class Effect(NamedTuple):
    """A term on one parameter. ``basis`` has a row for each subject, or each segment."""

    parameter: int
    term: Term
    places: np.ndarray
    basis: np.ndarray

    def value(self, theta: Tensor) -> Tensor:
        return self.term.effect.value(self.basis, theta[self.places])

    def slopes(self, theta: Tensor) -> Tensor:
        """The derivatives, with a column for each coefficient."""
        return self.term.effect.change(self.basis, theta[self.places], np.eye(len(self.places))).T


class Slot(NamedTuple):
    """An occasion's effect, or a coefficient of a time-varying covariate, at ``place`` in theta."""

    parameter: int
    place: int
    occasion: int | None
