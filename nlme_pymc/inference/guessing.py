"""Starting values from the data: for ``nl.auto``, and in place of values that are far off."""

import numpy as np
import scipy

from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.schedule import time_after_dose
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.model.errors import Error
from nlme_pymc.model.model import Model
from nlme_pymc.model.numbers import sigma_names
from nlme_pymc.model.population import Population

# Each name's size, as a factor on powers of a typical amount, concentration and time.
_VOLUME, _CLEARANCE, _RATE, _TIME = (1, -1, 0), (1, -1, -1), (0, 0, -1), (0, 0, 1)
_SIZES = {
    "V": (1, _VOLUME), "V1": (0.7, _VOLUME), "V2": (1, _VOLUME), "V3": (2, _VOLUME),
    "CL": (0.7, _CLEARANCE), "Q": (1, _CLEARANCE), "Q2": (2, _CLEARANCE), "Q3": (0.2, _CLEARANCE),
    "Vm": (1, _VOLUME), "CLm": (0.7, _CLEARANCE), "Vmax": (1, (1, 0, -1)), "Km": (0.5, (0, 1, 0)),
    "ka": (10, _RATE), "ka1": (20, _RATE), "ka2": (4, _RATE), "rate": (5, (1, 0, -1)),
    "Tlag": (0.02, _TIME), "Tlag1": (0.02, _TIME), "Tlag2": (0.2, _TIME),
    "Tk0": (0.2, _TIME), "MTT": (0.15, _TIME), "duration": (0.2, _TIME),
    "MTTa": (0.15, _TIME), "Td": (0.15, _TIME), "Ntr": (3, (0, 0, 0)), "sigmoidicity": (1.5, (0, 0, 0)),
}  # fmt: skip
_TIME_FACTORS = (1.0, 0.25, 4.0)
# An anchor counts as this share of one observation, of which at most this many count.
_ANCHORING, _MOST_OBSERVATIONS = 0.1, 200
# As shares of the data: a residual error to start from, and the least for a part of a combined one.
_ERROR, _MINOR_PART = 0.3, 0.05
# A start is far off if a leap by this factor, or its square, leaves less than this share of the misfit.
_FAR, _CLEARLY_BETTER = np.log(30), 0.8


class PooledFit:
    """One curve for all subjects, fitted to the observations on a nearly logarithmic scale. That has
    slopes where a likelihood has long been 0. ``shifts`` move the logarithms of ``names``."""

    def __init__(self, population: Population, compiled: CompiledModel, names: list[str]) -> None:
        self._compiled, self._distribution = compiled, population.distribution(population.start)
        self._names, self._entries = (
            names,
            [list(population.model.parameters).index(n) for n in names],
        )
        self._start = population.start[[population.typical[k] for k in self._entries]]
        self._observed = compiled.data.observations.dv.to_numpy()
        self.endpoints = [
            e for e in compiled.endpoints if isinstance(e.observation, Error) and len(e.rows)
        ]
        self.levels = [float(np.median(abs(self._observed[e.rows]))) or 1.0 for e in self.endpoints]

    def misfit(self, shifts: np.ndarray, *, slopes: bool = True) -> tuple[float, np.ndarray]:
        """Mean squares, added over the endpoints, and their gradient."""
        x, total, gradient = self._distribution.means.copy(), 0.0, np.zeros(len(shifts))
        x[:, self._entries] += shifts
        channels = self._compiled.tabulate(x, self._distribution.segments, slopes=slopes).channels
        channels[~(abs(channels) < 1e100)] = 0.0
        for endpoint, level in zip(self.endpoints, self.levels, strict=True):
            values, floor = endpoint.inputs(channels)[0], level / 10
            gaps = np.arcsinh(values[:, 0] / floor) - np.arcsinh(
                self._observed[endpoint.rows] / floor
            )
            total += gaps @ gaps / len(gaps)
            if slopes:
                gradient += (
                    2
                    * gaps
                    / np.hypot(values[:, 0], floor)
                    @ values[:, 1:][:, self._entries]
                    / len(gaps)
                )
        return total, gradient

    def anchors(self) -> list[np.ndarray]:
        """Shifts to the sizes that dimensional analysis gives, for the names that it knows."""
        data = self._compiled.data
        rows = self.endpoints[0].rows if self.endpoints else np.arange(len(self._observed))
        doses, since, values = data.records.amt, time_after_dose(data)[rows], self._observed[rows]
        doses, since, values = doses[doses > 0], since[since > 0], values[values > 0]
        if not (len(doses) and len(since) and len(values)):
            return []
        unit = self._compiled.model.values.get("unit_scale_pop", 1.0)
        scales = np.log([unit * doses.median(), np.quantile(values, 0.9), np.mean(since)])
        factors, powers = zip(*(_SIZES.get(name, (np.nan, _TIME)) for name in self._names))
        sizes = [np.log(factors) + powers @ (scales + np.log([1, 1, k])) for k in _TIME_FACTORS]
        return [np.nan_to_num(size - self._start) for size in sizes]

    def best(self, starts: list[np.ndarray], anchor: np.ndarray) -> np.ndarray:
        """It is held loosely to ``anchor``, so that what pooled data cannot tell, such as an
        unsampled absorption, stays plausible."""
        weight = min(len(self._observed), _MOST_OBSERVATIONS) / _ANCHORING

        def cost(shifts: np.ndarray) -> tuple[float, np.ndarray]:
            total, gradient = self.misfit(shifts)
            return weight * total + (shifts - anchor) @ (shifts - anchor), weight * gradient + 2 * (
                shifts - anchor
            )

        fits = (
            scipy.optimize.minimize(cost, x, jac=True, method="L-BFGS-B", tol=1e-4) for x in starts
        )
        return np.asarray(min(fits, key=lambda fit: fit.fun).x)


def with_guesses(model: Model, data: Data) -> Model:
    """Replace each ``nl.auto`` by a value from a pooled fit, which starts from dimensional analysis."""
    if not (unknown := model.guessed):
        return model
    names = [name for name in model.parameters if model.flat_name(name) in unknown]
    for name in names:
        if name not in _SIZES:
            raise ValueError(
                f"Give {name!r} a starting value. Found from the data: {', '.join(_SIZES)}."
            )
    population = Population(model.with_values(**dict.fromkeys(unknown, 1.0)), data)
    pooled, values = PooledFit(population, CompiledModel(population), names), {}
    if names:
        if not (anchors := pooled.anchors()):
            raise ValueError(
                "Starting values need doses, and concentrations after them. Give your own."
            )
        shifts = pooled.best(anchors, anchors[0])
        values = {model.flat_name(name): float(np.exp(shift)) for name, shift in zip(names, shifts)}
    for endpoint, level in zip(pooled.endpoints, pooled.levels, strict=True):
        for key, flat in sigma_names(model, endpoint.name).items():
            combined = "prop" in endpoint.observation.sigmas
            values[flat] = level * (_MINOR_PART if combined else _ERROR) if key == "add" else _ERROR
    return model.with_values(**{name: values.get(name, 1.0) for name in unknown})


def _scalable(population: Population) -> list[str]:
    model = population.model
    lognormal = [name for name, p in model.parameters.items() if p.scale.is_logarithmic]
    return [
        name for name in lognormal if model.flat_name(name) in model.values.keys() - model.fixed
    ]


def after_pooled_fit(
    population: Population, compiled: CompiledModel, theta: np.ndarray
) -> np.ndarray:
    """``theta``, moved as little as will make its typical curve follow the data."""
    pooled = PooledFit(population, compiled, names := _scalable(population))
    theta, places = theta.copy(), population.places([*map(population.model.flat_name, names)])
    if names and pooled.endpoints:
        shifts = (theta - population.start)[places]
        theta[places] = population.start[places] + pooled.best([shifts], shifts)
    return theta


def rescued(population: Population, compiled: CompiledModel, theta: np.ndarray) -> np.ndarray:
    """``theta``, with the pooled fit's typical values if the model's own are orders of magnitude off.

    From there a likelihood is 0, or flat, or leads the random effects to make up the difference.
    """
    names = _scalable(population)
    pooled, here = PooledFit(population, compiled, names), np.zeros(len(names))
    theta = theta.copy()
    for endpoint, level in zip(pooled.endpoints, pooled.levels, strict=True):
        # Where one part of a combined error starts near 0, the likelihood is too flat for it to grow.
        if {"add", "prop"} <= (flat := sigma_names(population.model, endpoint.name)).keys():
            places = population.places([flat["add"], flat["prop"]])
            least = np.where(
                population.free[places], np.log([_MINOR_PART * level, _MINOR_PART]), -np.inf
            )
            theta[places] = np.maximum(theta[places], least)
    if not names or not pooled.endpoints:
        return theta
    leaps = [count * _FAR * axis for axis in np.eye(len(names)) for count in (-2, -1, 1, 2)]
    own, *others = (pooled.misfit(shifts, slopes=False)[0] for shifts in [here, *leaps])
    if (
        not min(others) < _CLEARLY_BETTER * own
        and not own > len(pooled.endpoints) * (_FAR / 2) ** 2
    ):
        return theta
    anchors = pooled.anchors() or [here]
    nearest = pooled.best([here], here)
    widest = pooled.best(
        [*anchors, nearest, *(leaps[k] for k in np.argsort(others)[: len(names)])], anchors[0]
    )
    # Values that were roughly right keep their meaning, such as which side of a flip-flop they are on.
    plausible = abs(nearest).max() < _FAR / 1.5
    keeps = plausible and _CLEARLY_BETTER * pooled.misfit(nearest)[0] < pooled.misfit(widest)[0]
    theta[population.places([*map(population.model.flat_name, names)])] += (
        nearest if keeps else widest
    )
    return theta
