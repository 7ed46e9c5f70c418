"""The posterior of the population's numbers, in the coordinates of their PyMC variables."""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point

from nlme_pymc.bayes.batching import batched
from nlme_pymc.bayes.declaration import Standardized
from nlme_pymc.bayes.hamiltonian import State
from nlme_pymc.bayes.hierarchy import Hierarchy
from nlme_pymc.bayes.particles import Frame, Moments, Particles
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.lowering import evaluate
from nlme_pymc.model.priors import unchecked


def _start(hierarchy: Hierarchy) -> list[np.ndarray]:
    """As ``model.initial_point``, which compiles."""
    model, points = hierarchy.model, []
    known: dict[Tensor, np.ndarray] = {}
    for variable in model.free_RVs:
        known[variable] = value = evaluate(support_point(variable), known)
        if transform := model.rvs_to_transforms[variable]:
            value = evaluate(transform.forward(pt.as_tensor(value), *variable.owner.inputs), known)
        points.append(value)
    return points


def _moments(hierarchy: Hierarchy) -> list[Tensor]:
    """The fields of `Moments`. A mixture has a row for each subject in each class."""
    columns, population = [*hierarchy.columns], hierarchy.population
    if latent := population.model.latent:
        zeros = np.zeros(latent.levels)
        columns = [
            (column[:, None] + hierarchy.class_shifts.get(k, zeros)).ravel()
            for k, column in enumerate(columns)
        ]
    return [pt.stack(columns, axis=1), hierarchy.omega, pt.log(hierarchy.shares)]


class Posterior:
    """A `hamiltonian.Target`. A state's details are the points' ``x`` and their weights."""

    @double_precision()
    def __init__(
        self, hierarchy: Hierarchy, particles: Particles, chains: int, points: int,
        rng: np.random.Generator,
    ) -> None:  # fmt: skip
        model, self._particles, self._rng = hierarchy.model, particles, rng
        self._points, starts = particles.draw(chains, points, rng), _start(hierarchy)
        self._shapes = [start.shape for start in starts]
        self._ends = np.cumsum([0, *(start.size for start in starts)])
        # The other variables are correlations and the like, which each subject informs.
        is_standard = [isinstance(model.rvs_to_transforms[v], Standardized) for v in model.free_RVs]
        scales = np.where(is_standard, 1.0, hierarchy.population.n_subjects**-0.5)
        self.scales = np.repeat(scales, np.diff(self._ends))
        self.start = np.tile(np.concatenate([start.ravel() for start in starts]), (chains, 1))

        table = hierarchy.solver_table(hierarchy.by_class)
        *moments, segments = model.replace_rvs_by_values([*_moments(hierarchy), table])
        prior = unchecked(model.logp())
        values = [model.rvs_to_values[variable] for variable in model.free_RVs]
        examples = dict(zip(values, self.split(self.start)))
        self._moments = batched(examples, [*moments, segments])
        self._has_one_table = table.owner is None
        cotangents = [moment.type() for moment in moments]
        total = prior + sum((moment * each).sum() for moment, each in zip(moments, cotangents))
        gradients: Any = pytensor.grad(total, values, disconnected_inputs="ignore")
        examples |= dict(zip(cotangents, self._moments(*examples.values())))
        self._prior = batched(examples, [prior, *gradients])

    def split(self, position: np.ndarray) -> list[np.ndarray]:
        """Each variable's part, in its own shape after the first axis."""
        parts = zip(self._ends, self._ends[1:], self._shapes)
        return [position[:, a:b].reshape(len(position), *shape) for a, b, shape in parts]

    def _frame(self, values: list[np.ndarray]) -> Frame:
        *moments, segments = self._moments(*values)
        table = segments[0].copy() if self._has_one_table else segments
        return self._particles.frame(Moments(*moments), table)

    def at(self, position: np.ndarray) -> State:
        return self._state(position, self._frame(self.split(position)))

    def _state(self, position: np.ndarray, frame: Frame) -> State:
        values, weighing = self.split(position), self._particles.weigh(frame, self._points)
        prior, *parts = self._prior(*values, *weighing.gradient)
        gradient = np.hstack([part.reshape(len(position), -1) for part in parts])
        log_density = prior + weighing.log_likelihood
        is_lost = ~np.isfinite(log_density + gradient.sum(axis=1))
        log_density[is_lost], gradient[is_lost] = -np.inf, 0.0
        return State(position, log_density, gradient, (weighing.x, weighing.weights))

    def refreshed(self, state: State) -> State:
        frame, weights = self._frame(self.split(state.position)), state.details[1]
        self._points = self._particles.renewed(self._points, weights, frame, self._rng)
        return self._state(state.position, frame)

    def subjects(self, state: State) -> tuple[np.ndarray, np.ndarray]:
        """A draw of each subject's ``x``, and of its class."""
        x, weights = state.details
        picked = self._particles.pick(weights, self._rng)
        return x[picked], picked[1] % self._particles.n_classes
