"""Simulated event times: where the cumulative hazard reaches a random level."""

import numpy as np
import pandas as pd

from nlme_pymc.engine.compiled import FITTING_TOLERANCE
from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.model.events import ENTRY, TimeToEvent
from nlme_pymc.model.population import Population
from nlme_pymc.results.curves import Curves
from nlme_pymc.results.replicates import Batch, check_size

# The grid has 2**_HALVINGS cells. It only brackets each time, so it affects the speed alone.
_HALVINGS = 5


def _newton(
    age: np.ndarray, hazard: np.ndarray, reached: np.ndarray, level: np.ndarray
) -> np.ndarray:
    """A step in the logarithms of age and cumulative hazard, where Weibull's is a straight line."""
    with np.errstate(all="ignore"):
        return np.asarray(age * (level / reached) ** (reached / (hazard * age)))


class Hazard:
    """One endpoint's hazard, from each subject's entry to ``ends``.

    A *course* is one subject in one draw. Courses are numbered by draw, and then by subject.
    """

    def __init__(
        self, population: Population, endpoint: Endpoint, ends: float | None = None
    ) -> None:
        assert isinstance(endpoint.observation, TimeToEvent)
        self.population, self.name, self.model = population, endpoint.name, endpoint.observation
        data = population.data
        if (restarts := np.diff(data.stretches - data.records.subject, prepend=0) > 0).any():
            raise ValueError(
                f"The clock of subject {data.labels_where(restarts)} starts again, so events "
                "cannot be placed on it. Give each period an ID of its own."
            )
        self.rows = data.observations.iloc[endpoint.rows]
        rows = self.rows.assign(entry=self.rows.time * (self.model.kinds(self.rows) == ENTRY))
        first, last = rows.groupby("subject").first(), rows.groupby("subject").last()
        self.subjects, self.entry = first.index.to_numpy(), first.entry.to_numpy()
        # A subject that had its one event would otherwise have been followed to the study's end.
        stopped = (last.dv > 0) & (not self.model.repeated)
        self.end = np.where(stopped, rows.time.max(), last.time if ends is None else ends)
        self._grid = np.linspace(self.entry, self.end, 2**_HALVINGS + 1, axis=1)
        self._curves = Curves(population, self.subjects, self._grid, self.name)
        self.values_each = self._grid.size + data.records.size // 4

    def draw_events(
        self, batch: Batch, rng: np.random.Generator, *, repeated: bool, draws: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each event's course and time. ``draws`` is how many the whole simulation has."""
        x = batch.x[:, self.subjects]
        channels = self._curves.endpoint.inputs(self._curves.solve(x, batch.theta).channels)
        hazards, cumulative = (each.T.reshape(-1, self._grid.shape[1]) for each in channels)
        self._refuse_falling(cumulative)
        totals = cumulative[:, -1] - cumulative[:, 0]
        if repeated:
            check_size(draws, int(min(totals.sum() / len(x), 1e18)))
            courses = np.repeat(np.arange(len(totals)), rng.poisson(totals))
            levels = (1 - rng.random(len(courses))) * totals[courses]
            levels = levels[np.lexsort((levels, courses))]
        else:
            levels = rng.exponential(size=len(totals))
            courses = np.flatnonzero(levels < totals)
            levels = levels[courses]
        x = x.reshape(len(totals), -1)
        return courses, self._invert(x, batch.theta, hazards, cumulative, courses, levels)

    def _refuse_falling(self, cumulative: np.ndarray) -> None:
        highest = np.maximum.accumulate(cumulative, axis=1)
        with np.errstate(invalid="ignore"):
            falls = highest - cumulative > 10 * FITTING_TOLERANCE * (1 + abs(cumulative))
        if (bad := (falls | np.isnan(cumulative)).any(axis=1)).any():
            subject = self.population.data.subjects[self.subjects[bad.argmax() % len(self.entry)]]
            raise ValueError(
                f"The hazard of {self.name!r} is negative or undefined for a simulated subject "
                f"{subject}. Write it so that it cannot be, as with pt.exp or pt.maximum(..., 0)."
            )

    def _invert(
        self, x: np.ndarray, theta: np.ndarray, hazards: np.ndarray, cumulative: np.ndarray,
        courses: np.ndarray, levels: np.ndarray,
    ) -> np.ndarray:  # fmt: skip
        """When each course's cumulative hazard has risen by its level, to the solver's accuracy.

        Bisection takes over wherever Newton's step leaves the bracket or fails to halve the gap.
        """
        own, origin = courses % len(self.entry), cumulative[courses, 0]
        cell = np.zeros(len(courses), int)
        for step in 2 ** np.arange(_HALVINGS)[::-1]:
            cell += step * (cumulative[courses, cell + step] - origin < levels)
        entry = self.entry[own]
        low, high = (self._grid[own, cell + k] - entry for k in range(2))
        reached = cumulative[courses, cell + 1] - origin
        ages = _newton(high, hazards[courses, cell + 1], reached, levels)
        ages = np.where((low < ages) & (ages <= high), ages, (low + high) / 2)
        gaps, left = np.full(len(ages), np.inf), np.arange(len(ages))
        while len(left):
            age, level = ages[left], levels[left]
            hazard, reached = self._at(x, theta, courses[left], entry[left] + age)
            reached -= origin[left]
            low[left] = np.where(reached < level, age, low[left])
            high[left] = np.where(reached < level, high[left], age)
            newton = _newton(age, hazard, reached, level)
            gap, inside = abs(reached - level), (low[left] <= newton) & (newton <= high[left])
            finest = 1e-12 * (abs(entry[left]) + high[left]) + 1e-30
            done = (gap <= FITTING_TOLERANCE * level) | (high[left] - low[left] <= finest)
            otherwise = np.where(done, age, (low[left] + high[left]) / 2)
            ages[left] = np.where(inside & (gap < gaps[left] / 2), newton, otherwise)
            gaps[left], left = np.fmin(gap, gaps[left]), left[~done]
        return np.asarray(np.maximum(entry + ages, np.nextafter(entry, np.inf)))

    def _at(
        self, x: np.ndarray, theta: np.ndarray, courses: np.ndarray, times: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The hazard and its integral at each course's times. ``courses`` is sorted."""
        # Copies of a subject take its times, in rows of one width, with the spare places repeating.
        order = np.lexsort((times, courses))
        _, starts, counts = np.unique(courses, return_index=True, return_counts=True)
        width = int(np.ceil(counts.mean()))
        place = (np.arange(len(courses)) - np.repeat(starts, counts)) % width
        copy, owners = np.cumsum(place == 0) - 1, courses[place == 0]
        table = np.full((len(owners), width), -np.inf)
        table[copy, place] = times[order]
        subjects = self.subjects[owners % len(self.subjects)]
        curves = Curves(self.population, subjects, np.maximum.accumulate(table, axis=1), self.name)
        values = np.empty((2, len(times)))
        channels = curves.endpoint.inputs(curves.solve(x[None, owners], theta).channels)
        values[:, order] = np.array(channels)[:, copy * width + place, 0]
        return values[0], values[1]


def event_rows(hazard: Hazard, batch: Batch, draws: int, rng: np.random.Generator) -> pd.DataFrame:
    """A batch's simulated rows, in the form that the model is fitted to."""
    model, count = hazard.model, len(hazard.subjects)
    courses, times = hazard.draw_events(batch, rng, repeated=model.repeated, draws=draws)
    looks = [np.column_stack([np.arange(count), when]) for when in (hazard.entry, hazard.end)]
    if model.interval:
        own = np.searchsorted(hazard.subjects, hazard.rows.subject)
        looks.append(np.column_stack([own, hazard.rows.time]))
    seen, when = np.unique(np.vstack(looks), axis=0).T
    is_event = np.arange(len(courses) + len(batch.x) * len(seen)) < len(courses)
    courses = np.append(courses, seen.astype(int) + count * np.arange(len(batch.x))[:, None])
    times = np.append(times, np.tile(when, len(batch.x)))
    order = np.lexsort((~is_event, times, courses))
    shown = ~is_event[order] | (not model.interval)
    counts = np.diff(np.cumsum(is_event[order])[shown], prepend=0)
    courses, times = courses[order][shown], times[order][shown]
    earlier = np.cumsum(counts) - counts
    kept = model.repeated | (earlier == earlier[np.searchsorted(courses, courses)])
    columns = {
        "draw": batch.draws.start + courses // count,
        "ID": hazard.population.data.subjects[hazard.subjects[courses % count]],
        "TIME": times,
        "endpoint": hazard.name,
        "DV": counts.astype(float),
    }
    return pd.DataFrame(columns, np.full(len(times), -1))[kept]
