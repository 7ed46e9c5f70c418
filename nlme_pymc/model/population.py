"""The population distribution: from one vector ``theta`` to every subject's mean and covariance.

``theta`` holds all the model's numbers, fixed ones too, on unconstrained scales. A subject is a
vector ``x``: its parameters on their transformed scales, then its *slots* (effects that act on some
of its records only), then the logarithms of the residual errors. Some entries of ``x`` are random;
the others equal their mean.

The equations are those of `graph`. Methods that take ``theta`` as a `Tensor` take an array too.
"""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pymc as pm

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.records import Data
from nlme_pymc.model.covariance import Block, Covariance
from nlme_pymc.model.distribution import PopulationDistribution
from nlme_pymc.model.model import Model
from nlme_pymc.model.parameters import IDENTITY, LOG, Scale
from nlme_pymc.model.segments import Segments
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


class Population:
    """A model laid over a study's covariates."""

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model.resolve(data), data
        self.n_subjects = data.n_subjects
        if model.guessed:
            raise ValueError(f"{model.guessed[0]} has no value yet. Give it one, or fit the model.")
        values, frozen = self.model.values, self.model.fixed
        self.names = list(values)
        self.free = np.array([name not in frozen for name in self.names])
        self._place = {name: k for k, name in enumerate(self.names)}
        self.segments = Segments(self.model, data)
        if self.segments.count > data.n_subjects:
            self.model = self.model.integrating()
        self.typical = self.places([f"{name}_pop" for name in model.parameters])
        self.sigmas = self.places(
            [flat for key, o in model.observations.items() for flat in o.flat_names(key).values()]
        )
        self.effects = list(self._effects(varying=False))
        self.varying_effects = list(self._effects(varying=True))
        self.slots = [Slot(e.parameter, k, None) for e in self.varying_effects for k in e.places]
        self.slots += [
            Slot(k, self._place[f"iov_{name}"], occasion)
            for k, (name, parameter) in enumerate(model.parameters.items())
            for occasion in range(self.segments.n_occasions * (parameter.iov > 0))
        ]
        self.n_structural = len(self.typical) + len(self.slots)
        self.size = self.n_structural + len(self.sigmas)
        self.random, self.covariance = self._random_entries()
        self.is_linear = all(e.term.is_linear for e in self.effects + self.varying_effects)
        self.start = self.unconstrained(values)

    def places(self, names: list[str]) -> np.ndarray:
        return np.array([self._place[name] for name in names], dtype=int)

    @cached_property
    def labels(self) -> list[str]:
        """The structural entries of ``x``: parameters, coefficients, and ``<parameter>_<occasion>``."""
        names = list(self.model.parameters)
        return names + [
            self.names[s.place] if s.occasion is None else f"{names[s.parameter]}_{s.occasion + 1}"
            for s in self.slots
        ]

    @property
    def random_labels(self) -> list[str]:
        return [self.labels[k] for k in self.random]

    @cached_property
    def scales(self) -> list[Scale]:
        """The scale of each entry of theta, those of Omega aside."""
        scales = dict(zip(self.typical, (p.scale for p in self.model.parameters.values())))
        scales |= dict.fromkeys(self.sigmas, LOG)
        return [scales.get(k, IDENTITY) for k in range(len(self.names))]

    def natural(self, theta: np.ndarray) -> np.ndarray:
        """The values as users read them, over any leading axes."""
        values = np.stack([s.natural(theta[..., k]) for k, s in enumerate(self.scales)], axis=-1)
        return self.covariance.natural(values)

    def unconstrained(self, values: dict[str, float]) -> np.ndarray:
        natural = np.array([values[name] for name in self.names], dtype=float)
        for block in self.covariance.blocks:
            if np.linalg.eigvalsh(self.covariance.correlation(block, natural))[0] <= 0:
                names = ", ".join(self.names[k] for k in block.places)
                raise ValueError(f"{names} do not form a correlation matrix. Move them towards 0.")
        theta = np.array([scale.transformed(v) for scale, v in zip(self.scales, natural)])
        return self.covariance.from_natural(theta)

    def borrow(self, other: "Population", theta: np.ndarray) -> np.ndarray:
        """theta for this model from a relative's, which differs in its coefficients only."""
        known = dict(zip(other.names, theta, strict=True))
        for name, terms in other.model.effects.items():
            for term in terms:
                if term not in self.model.effects.get(name, ()):
                    known |= dict.fromkeys(term.coefficient_names(name), 0.0)
        return np.where(self.free, [known.get(name, 0.0) for name in self.names], self.start)

    def take(self, subjects: np.ndarray) -> Self:
        """The distribution of these subjects' ``x``, for weighing points that exist already."""
        # Both are computed here first, so that every copy shares them.
        design, _ = self._first_design, self.entry_units
        taken = copy.copy(self)
        taken.effects = [effect._replace(basis=effect.basis[subjects]) for effect in self.effects]
        taken.n_subjects, vars(taken)["_first_design"] = len(subjects), design[subjects]
        return taken

    def model_at(self, theta: np.ndarray) -> Model:
        values = zip(self.names, self.natural(theta).tolist(), self.free, strict=True)
        return self.model.with_values(**{name: value for name, value, free in values if free})

    def mean_columns(self, theta: Tensor) -> list[Tensor]:
        """The mean of each entry of ``x``, for all subjects or for each."""
        columns = [theta[k] for k in self.typical]
        for effect in self.effects:
            columns[effect.parameter] = columns[effect.parameter] + effect.value(theta)
        columns += [theta[slot.place] * float(slot.occasion is None) for slot in self.slots]
        return columns + [theta[k] for k in self.sigmas]

    def segment_columns(self, theta: Tensor) -> list[Tensor]:
        """The solver's table, as matrices to set side by side: regressors; then offsets and slots'
        weights, from the effects' tangents at theta."""
        offsets, weights = [np.zeros((self.segments.count, 1))] * len(self.typical), []
        for effect in self.varying_effects:
            weights.append(effect.slopes(theta))
            offset = effect.value(theta) - weights[-1] @ theta[effect.places]
            offsets[effect.parameter] = offsets[effect.parameter] + offset[:, None]
        occasions = [s.occasion for s in self.slots if s.occasion is not None]
        indicators = self.segments.occasion[:, None] == np.array(occasions, dtype=int)
        return [self.segments.regressors, *offsets, *weights, indicators.astype(float)]

    def random_effects(self, means: Tensor, omega: Tensor) -> Tensor:
        """The PyMC distribution of every subject's random entries. ``omega`` is their covariance
        matrix, or their standard deviations if they are independent."""
        family = pm.MvNormal if omega.ndim == 2 else pm.Normal
        return family.dist(means, omega, shape=(self.n_subjects, len(self.random)))

    def distribution(self, theta: np.ndarray) -> PopulationDistribution:
        means = np.empty((self.n_subjects, self.size))
        with np.errstate(all="ignore"):
            for k, column in enumerate(self.mean_columns(theta)):
                means[:, k] = column
            table = self._first_table if self.is_linear else self._segment_table(theta)
        return PopulationDistribution(means, self.covariance.matrix(theta), table, self.random)

    def valid_distribution(self, theta: np.ndarray) -> PopulationDistribution | None:
        """None where a proportional term turns negative, or a block is no covariance matrix."""
        distribution = self.distribution(theta)
        finite = np.isfinite(distribution.means).all() and np.isfinite(distribution.segments).all()
        return distribution if finite and self.covariance.is_valid(theta) else None

    @cached_property
    def mean_places(self) -> np.ndarray:
        """The free entries of theta that move the means."""
        return np.setdiff1d(np.flatnonzero(self.free), self.covariance.places)

    @cached_property
    def spread_places(self) -> np.ndarray:
        """The free entries of theta that move the covariance."""
        return np.intersect1d(np.flatnonzero(self.free), self.covariance.places)

    def design(self, theta: np.ndarray) -> np.ndarray:
        """The means' derivatives: subjects by entries of ``x`` by ``mean_places``."""
        return self._first_design if self.is_linear else self._design(theta)

    def shared_places(self, theta: np.ndarray) -> np.ndarray:
        """Those of ``mean_places`` that move an entry of ``x`` with no random effect."""
        moves = np.delete(self.design(theta), self.random, axis=1).any(axis=(0, 1))
        return np.asarray(self.mean_places[moves])

    def covariance_design(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Which of ``mean_places`` move the covariance too, if any, and each subject's derivatives."""
        return None

    @cached_property
    def entry_units(self) -> np.ndarray:
        """For each entry of ``x``, the change that moves a log or a logit by 1; infinite for a normal
        parameter, which has the data's units."""
        units = [
            np.inf if p.scale.family == "normal" else 1.0 for p in self.model.parameters.values()
        ]
        weights = abs(self._first_table[:, self._first_table.shape[1] - len(self.slots) :])
        slots = [units[s.parameter] / (w or 1.0) for s, w in zip(self.slots, weights.max(axis=0))]
        return np.array([*units, *slots, *[1.0] * len(self.sigmas)])

    @cached_property
    def _first_design(self) -> np.ndarray:
        return self._design(self.start)

    @cached_property
    def _first_table(self) -> np.ndarray:
        return self._segment_table(self.start)

    def _design(self, theta: np.ndarray) -> np.ndarray:
        design = np.zeros((self.n_subjects, self.size, len(theta)))
        for k, place in enumerate([*self.typical, *(s.place for s in self.slots), *self.sigmas]):
            design[:, k, place] = 1.0
        for effect in self.effects:
            design[:, effect.parameter, effect.places] += effect.slopes(theta)
        return np.ascontiguousarray(design[:, :, self.mean_places])

    def _segment_table(self, theta: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.hstack(self.segment_columns(theta)))

    def _effects(self, *, varying: bool) -> Iterator[Effect]:
        rows = self.segments.first_records if varying else self.data.first_records
        for k, name in enumerate(self.model.parameters):
            for term in self.model.effects.get(name, ()):
                if (term.column in self.segments.varying and term.at is None) == varying:
                    places = self.places(term.coefficient_names(name))
                    yield Effect(k, term, places, term.complete_basis(self.data)[rows])

    def _random_entries(self) -> tuple[np.ndarray, Covariance]:
        parameters = self.model.parameters
        between = [name for name, parameter in parameters.items() if parameter.omega > 0]
        within = {
            len(parameters) + k: s for k, s in enumerate(self.slots) if s.occasion is not None
        }
        blocks = []
        for members in self.model.blocks:
            pairs = [(members[i], members[j]) for i, j in zip(*np.tril_indices(len(members), -1))]
            pairs = [pair if pair in self.model.correlations else pair[::-1] for pair in pairs]
            places = self.places([f"corr_{a}_{b}" for a, b in pairs])
            dimensions = np.array([between.index(name) for name in members])
            free, omegas = (
                bool(self.free[places].all()),
                self.places([f"omega_{n}" for n in members]),
            )
            blocks.append(Block(dimensions, places, free, free and bool(self.free[omegas].all())))
        pivots = [
            *self.places([f"omega_{n}" for n in between]),
            *(s.place for s in within.values()),
        ]
        random = [*map(list(parameters).index, between), *within]
        return np.array(random, dtype=int), Covariance(np.array(pivots, dtype=int), blocks)
