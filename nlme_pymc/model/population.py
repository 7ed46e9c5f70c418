"""The population distribution: from one vector ``theta`` to every subject's mean and covariance.

``theta`` holds all the model's numbers, fixed ones too, on unconstrained scales. A subject is a
vector ``x``: its parameters on their transformed scales, then its *slots* (effects that act on some
of its records only), then the logarithms of the residual errors. Some entries of ``x`` are random;
the others equal their mean.

The equations are those of `graph`. Methods that take ``theta`` as a `Tensor` take an array too.
"""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pymc as pm

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.data.records import Data
from nlme_pymc.model.covariance import INSIDE
from nlme_pymc.model.distribution import Mixing, PopulationDistribution, rows_of
from nlme_pymc.model.effects import Effect, Slot
from nlme_pymc.model.latent import Latent, Shares
from nlme_pymc.model.model import Model
from nlme_pymc.model.numbers import sigma_names
from nlme_pymc.model.parameters import IDENTITY, LOG, Scale
from nlme_pymc.model.penalty import Penalty, Placed
from nlme_pymc.model.random_effects import random_entries
from nlme_pymc.model.segments import Segments


class Population:
    """A model laid over a study's covariates. ``typical`` has the place in theta of each parameter's
    typical value, by its entry in ``x``; a formula has none."""

    n_classes = 1

    def __init__(self, model: Model, data: Data) -> None:
        self.model, self.data = model.resolve(data), data
        self.study, self.n_subjects = data, data.n_subjects
        self.n_parameters = len(model.parameters)
        if model.guessed:
            raise ValueError(f"{model.guessed[0]} has no value yet. Give it one, or fit the model.")
        values, frozen = self.model.values, self.model.fixed
        self.names = list(values)
        self.free = np.array([name not in frozen for name in self.names])
        self._place = {name: k for k, name in enumerate(self.names)}
        self.segments = Segments(self.model, data)
        if self.segments.count > data.n_subjects:
            self.model = self.model.integrating()
        self.typical = {
            k: self._place[model.flat_name(name)]
            for k, (name, parameter) in enumerate(model.parameters.items())
            if parameter.typical is not None
        }
        self.sigmas = self.places(
            [flat for key in model.observations for flat in sigma_names(model, key).values()]
        )
        self.effects = list(self._effects(varying=False))
        self.varying_effects = list(self._effects(varying=True))
        self.slots = [Slot(e.parameter, k, None) for e in self.varying_effects for k in e.places]
        self.slots += [
            Slot(k, self._place[model.flat_name(name, "iov")], occasion)
            for k, (name, parameter) in enumerate(model.parameters.items())
            for occasion in range(self.segments.n_occasions * (parameter.iov > 0))
        ]
        self.n_structural = self.n_parameters + len(self.slots)
        self.size = self.n_structural + len(self.sigmas)
        self.random, self.covariance = random_entries(self.model, self.slots)
        self.is_linear = all(e.term.is_linear for e in self.effects + self.varying_effects)
        latent, self._is_assigned = self.model.latent, False
        places = self.places(latent.share_names) if latent else None
        self.shares = None if places is None else Shares(places, self.free[places])
        self.start = self.within_priors(self.unconstrained(values))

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
        """The scale of each entry of theta, those of Omega and the shares aside."""
        parameters, scales = list(self.model.parameters.values()), [IDENTITY] * len(self.names)
        for entry, place in self.typical.items():
            scales[place] = parameters[entry].scale_of_typical
        of_sigmas = (o.scale_of(key) for o in self.model.observations.values() for key in o.sigmas)
        for place, scale in zip(self.sigmas, of_sigmas, strict=True):
            scales[place] = scale
        return scales

    @cached_property
    def ranges(self) -> np.ndarray:
        """The ends of each number's natural range."""
        ranges = np.array([(scale.lower, scale.upper) for scale in self.scales]).reshape(-1, 2)
        ranges[self.covariance.places], ranges[self.covariance.pivots] = (-1, 1), (0, np.inf)
        if self.shares:
            ranges[self.shares.places] = 0, 1
        return ranges

    @cached_property
    def error_sizes(self) -> np.ndarray:
        """The places of those sigmas that are positive, which leaves out correlations."""
        return self.sigmas[[self.scales[k] == LOG for k in self.sigmas]]

    @cached_property
    def penalty(self) -> Penalty:
        places = self.places(list(self.model.priors))
        priors = [Placed(p, k, *self.ranges[k]) for p, k in zip(self.model.priors.values(), places)]
        return Penalty(priors, self.natural, self.covariance.pivots)

    def within_priors(self, theta: np.ndarray) -> np.ndarray:
        """theta, with any number that its prior rules out moved to where it does not."""
        if self.penalty(theta, barrier=True) < np.inf:
            return theta
        values = self.penalty.within_support(self.natural(theta))
        return self.unconstrained(dict(zip(self.names, values)))

    def natural(self, theta: np.ndarray) -> np.ndarray:
        """The values as users read them, over any leading axes."""
        values = theta.astype(float)
        for k, scale in enumerate(self.scales):
            values[..., k] = scale.natural(theta[..., k])
        return self.covariance.natural(self.shares.natural(values) if self.shares else values)

    def unconstrained(self, values: dict[str, float]) -> np.ndarray:
        natural = np.array([values[name] for name in self.names], dtype=float)
        for block in self.covariance.blocks:
            if np.linalg.eigvalsh(self.covariance.correlation(block, natural))[0] <= 0:
                names = ", ".join(self.names[k] for k in block.places)
                raise ValueError(f"{names} do not form a correlation matrix. Move them towards 0.")
        theta = np.array([scale.transformed(v) for scale, v in zip(self.scales, natural)])
        return self.covariance.from_natural(
            self.shares.from_natural(theta) if self.shares else theta
        )

    def nearest(self, values: Mapping[Any, Any]) -> np.ndarray:
        """`unconstrained`, for values that a fit may have left at an end of their range."""
        natural = np.array([values[name] for name in self.names], dtype=float)
        with np.errstate(all="ignore"):
            try:
                return self.unconstrained(dict(zip(self.names, natural)))
            except ValueError:
                for block in self.covariance.blocks:
                    natural[block.places] = np.nan_to_num(natural[block.places]) * INSIDE
                return self.unconstrained(dict(zip(self.names, natural)))

    def borrow(self, other: "Population", theta: np.ndarray) -> np.ndarray:
        """theta for this model from a relative's, which differs in its coefficients only."""
        known = dict(zip(other.names, theta, strict=True))
        for name, terms in other.model.effects.items():
            for term in terms:
                if term not in self.model.effects.get(name, ()):
                    known |= dict.fromkeys(term.coefficient_names(name), 0.0)
        theta = np.where(self.free, [known.get(name, 0.0) for name in self.names], self.start)
        return self.within_priors(theta)

    def take(self, subjects: np.ndarray) -> Self:
        """The distribution of these subjects' ``x``, for weighing points that exist already."""
        # Both are computed here first, so that every copy shares them.
        design, _ = self._first_design, self.entry_units
        taken, rows = copy.copy(self), rows_of(subjects, self.n_classes)
        taken.effects = [effect._replace(basis=effect.basis[rows]) for effect in self.effects]
        taken.n_subjects, vars(taken)["_first_design"] = len(rows), design[rows]
        return taken

    def assigned(self, classes: np.ndarray) -> Self:
        """With each subject in a known level of the latent class, counted from 0."""
        assigned = copy.copy(self)
        assigned._assign(classes)
        return assigned

    def _assign(self, classes: np.ndarray) -> None:
        self._is_assigned = True
        vars(self).pop("_first_design", None)
        self.effects = [
            e._replace(basis=np.eye(e.term.levels)[classes, 1:])
            if isinstance(e.term, Latent)
            else e
            for e in self.effects
        ]

    def _mixing(self, theta: np.ndarray) -> Mixing | None:
        if self.shares is None or self._is_assigned:
            return None
        shifts = np.zeros((len(self.shares.places) + 1, self.size))
        for effect in self.effects:
            if isinstance(effect.term, Latent):
                shifts[1:, effect.parameter] += theta[effect.places]
        return Mixing(self.shares.of_levels(theta), shifts)

    def intercepts(self, theta: Tensor) -> list[Tensor]:
        """Each parameter's transformed typical value, which for a formula is 0."""
        entries = range(self.n_parameters)
        return [
            theta[..., self.typical[k]] if k in self.typical else np.float64(0) for k in entries
        ]

    def under(self, model: Model) -> "Population":
        """The same study under a model that differs in its values, or in which are fixed."""
        return type(self)(model, self.study)

    def model_at(self, theta: np.ndarray) -> Model:
        values = zip(self.names, self.natural(theta).tolist(), self.free, strict=True)
        return self.model.with_values(**{name: value for name, value, free in values if free})

    def mean_columns(self, theta: Tensor) -> list[Tensor]:
        """The mean of each entry of ``x``, for all subjects or for each."""
        columns = self.intercepts(theta)
        for effect in self.effects:
            columns[effect.parameter] = columns[effect.parameter] + effect.value(theta)
        columns += [theta[slot.place] * float(slot.occasion is None) for slot in self.slots]
        return columns + [theta[k] for k in self.sigmas]

    def segment_columns(self, theta: Tensor) -> list[Tensor]:
        """The solver's table, as matrices to set side by side: regressors; then offsets and slots'
        weights, from the effects' tangents at theta."""
        offsets, weights = [np.zeros((self.segments.count, 1))] * self.n_parameters, []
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
        return PopulationDistribution(
            means, self.covariance.matrix(theta), table, self.random, self._log_shares(theta),
            self._mixing(theta), self.penalty(theta, barrier=True),
        )  # fmt: skip

    def _log_shares(self, theta: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    def valid_distribution(self, theta: np.ndarray) -> PopulationDistribution | None:
        """None where a proportional term turns negative, a block is no covariance matrix, or a
        prior has no density."""
        distribution = self.distribution(theta)
        finite = np.isfinite(distribution.means).all() and np.isfinite(distribution.segments).all()
        return (
            distribution
            if finite and distribution.penalty < np.inf and self.covariance.is_valid(theta)
            else None
        )

    @cached_property
    def mean_places(self) -> np.ndarray:
        """The free entries of theta that move the means."""
        others = [*self.covariance.places, *(self.shares.places if self.shares else ())]
        return np.setdiff1d(np.flatnonzero(self.free), others)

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
        others = enumerate([*(slot.place for slot in self.slots), *self.sigmas], self.n_parameters)
        for k, place in (*self.typical.items(), *others):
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
