"""Hamiltonian Monte Carlo on several chains in step, which share one metric and one step size."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

_ACCEPTANCE, _DIVERGENT, _MOST_STEPS = 0.87, 1000.0, 64
# On the metric's scale. At a kink the gradient holds only a little way, and would fling a chain far off.
# Any force that depends on the position alone leaves the draws exact.
_MOST_FORCE = 5.0
# The metric is fitted again after these shares of the tuning, to the later half of the draws so far.
_WINDOWS = (0.1, 0.2, 0.4, 0.75)


class State(NamedTuple):
    """Each array has the chains on its first axis. ``details`` are the target's own."""

    position: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray
    details: tuple[np.ndarray, ...]

    def unless(self, chosen: np.ndarray, other: "State") -> "State":
        """With the ``chosen`` chains taken from ``other``."""
        pairs = zip((*self[:3], *self.details), (*other[:3], *other.details), strict=True)
        position, log_density, gradient, *details = (
            np.where(chosen.reshape(-1, *[1] * (own.ndim - 1)), new, own) for own, new in pairs
        )
        return State(position, log_density, gradient, tuple(details))


class Target(Protocol):
    def at(self, position: np.ndarray) -> State:
        """Where the density is 0, the gradient must still be finite."""

    def refreshed(self, state: State) -> State:
        """After a Gibbs step in whatever else the density depends on."""


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    sizes, axes = np.linalg.eigh(matrix)
    return np.asarray(axes * abs(sizes) ** exponent @ axes.T)


def fitted_metric(positions: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, float]:
    """A root of the inverse mass matrix, and the time that the widest coordinate takes to forget itself.

    The matrix is the geometric mean of the draws' covariance and the inverse of their gradients', as in
    nutpie. For a normal target that is exact from a handful of draws.
    """
    count, size = positions.shape
    spreads = positions.std(axis=0)
    scale = np.sqrt(spreads / gradients.std(axis=0))
    ridge = (size / count) ** 2 * np.eye(size)
    of_draws, of_gradients = (np.cov(x.T) + ridge for x in (positions / scale, gradients * scale))
    half = _power(of_gradients, 0.5)
    root = scale[:, None] * np.linalg.solve(half, _power(half @ of_draws @ half, 0.25))
    return root, float(np.pi / 2 * (spreads / np.linalg.norm(root, axis=1)).max())


def _transition(
    target: Target,
    state: State,
    root: np.ndarray,
    step: float,
    count: int,
    rng: np.random.Generator,
) -> tuple[State, dict[str, np.ndarray]]:
    momentum, trial = rng.standard_normal(state.position.shape), state
    first = np.vecdot(momentum, momentum) / 2 - state.log_density
    for _ in range(count):
        momentum += step / 2 * np.clip(trial.gradient @ root, -_MOST_FORCE, _MOST_FORCE)
        trial = target.at(trial.position + step * momentum @ root.T)
        momentum += step / 2 * np.clip(trial.gradient @ root, -_MOST_FORCE, _MOST_FORCE)
    last = np.vecdot(momentum, momentum) / 2 - trial.log_density
    error = np.where(np.isfinite(last), last - first, np.inf)
    acceptance = np.exp(-np.maximum(error, 0))
    moves = rng.random(len(error)) < acceptance
    state = state.unless(moves, trial)
    return state, {
        "lp": state.log_density,
        "energy": np.where(moves, last, first),
        "acceptance_rate": acceptance,
        "diverging": error > _DIVERGENT,
        "step_size": np.full(len(error), step),
        "n_steps": np.full(len(error), count),
    }


def transitions(
    target: Target, state: State, scales: np.ndarray, tune: int, rng: np.random.Generator
) -> Iterator[tuple[State, dict[str, np.ndarray]]]:
    """Without end. The first ``tune`` of them adapt, from a diagonal metric with these ``scales``."""
    root, duration, step = np.diag(scales), 1.0, len(scales) ** -0.25 / 2
    visited: list[tuple[np.ndarray, np.ndarray]] = []
    ends, since = {round(share * tune) for share in _WINDOWS}, 0
    while True:
        # A fixed length would bring some coordinates back to where they began.
        count = int(np.clip(duration / step * rng.uniform(0.7, 1.3) + rng.random(), 1, _MOST_STEPS))
        state, statistics = _transition(target, target.refreshed(state), root, step, count, rng)
        yield state, statistics
        if len(visited) < tune:
            visited.append((state.position, state.gradient))
            since += 1
            step *= np.exp(2 * (statistics["acceptance_rate"].mean() - _ACCEPTANCE) / since**0.5)
            if len(visited) in ends:
                positions, gradients = map(np.concatenate, zip(*visited[len(visited) // 2 :]))
                if (np.ptp(positions, axis=0) * np.ptp(gradients, axis=0) > 0).all():
                    (root, duration), since = fitted_metric(positions, gradients), 0
