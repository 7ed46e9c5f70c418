"""The data, the path of the estimation, and how well the model fits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy import special

from nlme_pymc.data.cells import label
from nlme_pymc.data.kinds import MOST_LEVELS, is_measurement
from nlme_pymc.data.records import Data
from nlme_pymc.inference.solution import Stream, generator
from nlme_pymc.reporting.style import BLUE, GREY, INK, ORANGE, dots, grid, panels, plain, trend
from nlme_pymc.results.curves import Curves
from nlme_pymc.results.fit import Fit

# For a subject whose clock starts again.
_PERIODS = ((BLUE, "o"), ("#1b7837", "^"), ("#762a83", "s"), ("#8c510a", "D"))


def data(study: Data | Fit, *, log: bool = False) -> Figure:
    """Each endpoint against time: a line for each subject, or the share of each of a few levels."""
    study = study.data if isinstance(study, Fit) else study
    figure, axes = panels(len(study.endpoints), 3, (4.8, 3.4))
    rows = study.observations.assign(stretch=study.stretches[study.records.observed])
    for axis, (name, own) in zip(axes, rows.groupby("endpoint")):
        if own.dv.nunique() <= MOST_LEVELS and own.time.nunique() < len(own) / 3:
            bins = pd.qcut(own.time, 10, duplicates="drop") if own.time.nunique() > 12 else own.time
            x = own.time.groupby(bins.to_numpy()).median()
            for level, share in pd.crosstab(
                bins.to_numpy(), own.dv.to_numpy(), normalize="index"
            ).items():
                axis.plot(x, share, "o-", ms=3, label=f"DV = {label(level)}")
            axis.legend(frameon=False, fontsize=8)
            axis.set(xlabel="time", ylabel="proportion", ylim=(0, 1))
            continue
        lines = np.split(own[["time", "dv"]].to_numpy(), np.flatnonzero(np.diff(own.stretch)) + 1)
        axis.add_collection(
            LineCollection(lines, colors=BLUE, lw=0.6, alpha=min(0.5, 3 / len(lines) ** 0.5))
        )
        dots(axis, own.time, own.dv, np.where(own.cens == 0, BLUE, ORANGE))
        title = plain(name) if study.endpoints_are_named or len(axes) > 1 else "DV"
        axis.set(xlabel="time", ylabel=title, yscale="log" if log else "linear")
    return figure


def convergence(fit: Fit) -> Figure:
    """Each estimate by iteration. After the line come the rounds of importance sampling."""
    history, errors = fit.history.loc[:, fit.population.free], fit.standard_errors
    figure, axes = panels(history.shape[1], 4, (2.8, 1.8))
    for axis, (name, values) in zip(axes, history.items()):
        axis.plot(values, color=BLUE, lw=1)
        axis.axvline(len(values) - 1 - fit.solution.rounds, color=GREY, lw=0.8)
        axis.set_title(plain(name), fontsize=10)
        # Without a scale to judge by, the last small steps would look like a runaway.
        margin = np.fmin(errors[name], abs(values.iloc[-1]))
        axis.update_datalim([(0, values.iloc[-1] + side * margin) for side in (-1, 1)])
        axis.autoscale_view()
        axis.ticklabel_format(axis="y", useOffset=False)
    warm = len(history) == 1 + fit.solution.rounds
    figure.supxlabel("round, from a related fit" if warm else "iteration", fontsize=10)
    return figure


def goodness_of_fit(fit: Fit, *, residual: str = "NPDE", log: bool = False) -> Figure:
    """Observations against predictions, and a ``residual`` against time and the prediction:
    NPDE, CWRES or IWRES. ``log`` puts the observations and predictions on logarithmic axes."""
    if residual not in ("NPDE", "CWRES", "IWRES"):
        raise ValueError(f"residual must be 'NPDE', 'CWRES' or 'IWRES', not {residual!r}.")
    table = fit.predictions().assign(colour=np.where(fit.data.observations.cens == 0, BLUE, ORANGE))
    groups = list(table.dropna(subset=residual).groupby("endpoint", sort=False))
    if not groups:
        raise ValueError(f"This model has no {residual}. Use nl.plot.vpc.")
    figure, axes = grid(len(groups), 5, (2.7, 2.7))
    for row, (name, own) in zip(axes, groups):
        pairs = [("PRED", "DV"), ("IPRED", "DV"), ("TIME", residual), ("PRED", residual)]
        for axis, (x, y) in zip(row, pairs):
            dots(axis, own[x], own[y], own.colour)
            trend(axis, own[x], own[y])
            if y == "DV":
                ends = own.DV[own.DV > 0 if log else slice(None)].agg(["min", "max"])
                axis.plot(ends, ends, color=INK, lw=0.8)
            else:
                axis.axhline(0, color=INK, lw=0.8)
            axis.set(xlabel=x, ylabel=plain(name) if y == "DV" else y)
            axis.set_xscale("log" if log and x != "TIME" else "linear")
            axis.set_yscale("log" if log and y == "DV" else "linear")
        dots(
            row[4],
            special.ndtri((np.arange(len(own)) + 0.5) / len(own)),
            np.sort(own[residual]),
            BLUE,
        )
        row[4].axline((0, 0), slope=1, color=INK, lw=0.8)
        row[4].set(xlabel="normal quantile", ylabel=residual)
    return figure


def _draws(fit: Fit, subjects: np.ndarray, count: int) -> np.ndarray:
    return fit.cloud(16).resample(
        fit.individuals.rows[subjects], count, generator(fit.random_seed, Stream.DRAWS)
    )


def _times_to_draw(study: Data) -> np.ndarray:
    """A row for each stretch: an even grid, with each record's time, and points that crowd after
    each dose and just before it, so that no peak or trough falls between them."""
    rows = []
    for _, own in study.records.groupby(study.stretches):
        first, last = own.time.min(), own.time.max()
        doses = own[own.evid.isin([1, 4])]
        given = [d.time + d.ii * np.arange(d.addl + 1) for d in doses.itertuples()]
        starts = np.unique(np.concatenate([[], *given]))
        starts = starts[starts < last]
        shares = np.linspace(0, 1 - 1e-9, max(600 // max(len(starts), 1), 12)) ** 2
        dosed = starts[:, None] + np.diff(starts, append=last)[:, None] * shares
        even = np.linspace(first if first < last else 0, last, 240)
        rows.append(np.unique(np.concatenate([even, own.time, dosed.ravel()])))
    width = max(map(len, rows))
    return np.array([np.pad(row, (0, width - len(row)), "edge") for row in rows])


def individual_fits(
    fit: Fit,
    subjects: Sequence[Any] | None = None,
    *,
    endpoint: str | None = None,
    log: bool = False,
) -> Figure:
    """Subjects' observations, their typical curve, and a 90% band from their conditional draws.

    By default, twelve subjects spread through the study, and the first endpoint.
    """
    names = list(fit.model.observations)
    if (endpoint := endpoint or names[0]) not in names:
        raise ValueError(f"endpoint must be one of {', '.join(names)}, not {endpoint!r}.")
    chosen = np.unique(np.linspace(0, fit.data.n_subjects - 1, 12).astype(int))
    if subjects is not None and (chosen := fit.data.subjects.get_indexer(subjects)).min() < 0:
        raise ValueError(f"There is no subject {subjects[int(chosen.argmin())]!r}.")
    few = fit.data.resample(chosen)
    times = _times_to_draw(few)
    x = np.tile(fit.individuals.distribution.means[chosen], (101, 1, 1))
    x[1:, :, fit.population.random] = _draws(fit, chosen, 100).swapaxes(0, 1)
    sampled = Curves(fit.individuals.population, chosen, times, endpoint)
    curves = sampled.solve(x, fit.solution.theta).expected(sampled.endpoint)
    figure, axes = panels(len(chosen), 4, (2.8, 2.1))
    owners = few.records.subject.groupby(few.stretches).first()
    rows = few.records.assign(stretch=few.stretches)[few.records.observed]
    rows = rows[rows.endpoint == endpoint] if len(few.endpoints) > 1 else rows
    for k, values in enumerate(curves.reshape(*times.shape, -1)):
        period = int((owners[:k] == owners[k]).sum()) % len(_PERIODS)
        axis, when, (colour, marker) = axes[owners[k]], times[k], _PERIODS[period]
        low, middle, high = np.quantile(values[:, 1:], [0.05, 0.5, 0.95], axis=1)
        axis.fill_between(when, low, high, color=colour, alpha=0.25, lw=0, label="90% band")
        axis.plot(when, middle, color=colour, lw=1.2, label="individual")
        axis.plot(when, values[:, 0], "--", color=GREY, lw=1, label="typical")
        own = rows[rows.stretch == k]
        inks = np.where(own.cens == 0, colour if period else INK, ORANGE)
        axis.scatter(own.time, own.dv, 12, inks, marker=marker, zorder=3)
    for axis, k in zip(axes, chosen):
        axis.set_title(plain(fit.data.subjects[k]), fontsize=10)
        axis.set_yscale("log" if log else "linear")
    handles, texts = axes[0].get_legend_handles_labels()
    figure.legend(handles[:3], texts[:3], loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("time", fontsize=10)
    figure.supylabel(plain(endpoint), fontsize=10)
    return figure


def _etas(fit: Fit, count: int) -> dict[str, np.ndarray]:
    """Subjects by draws. Draws do not shrink towards 0, as modes and means do."""
    names = [name for name, parameter in fit.model.parameters.items() if parameter.omega > 0]
    if not names:
        raise ValueError("The model has no random effects between subjects.")
    eta = (
        _draws(fit, np.arange(fit.data.n_subjects), count)
        - fit.individuals.distribution.means[:, None, fit.population.random]
    )
    return {name: eta[..., k] for k, name in enumerate(names)}


def random_effects(fit: Fit) -> Figure:
    """The conditional draws of each random effect, against the normal that the model assumes."""
    etas = _etas(fit, 20)
    figure, axes = panels(len(etas), 4, (2.8, 2.3))
    for axis, (name, eta) in zip(axes, etas.items()):
        omega = fit.model.parameters[name].omega
        x = np.linspace(min(eta.min(), -3 * omega), max(eta.max(), 3 * omega), 200)
        axis.hist(
            eta.ravel(),
            int(np.clip(2 * len(eta) ** 0.5, 8, 40)),
            density=True,
            color=BLUE,
            alpha=0.5,
        )
        axis.plot(
            x, np.exp(-0.5 * (x / omega) ** 2) / (omega * np.sqrt(2 * np.pi)), color=INK, lw=1
        )
        axis.set(xlabel=plain(f"eta_{name}"), yticks=[])
    return figure


def against_covariates(fit: Fit, covariates: Sequence[str] | None = None) -> Figure:
    """Conditional draws of the random effects against baseline covariates, by default the first six."""
    table = fit.data.covariates.iloc[fit.data.first_records]
    usable = [
        c
        for c in table
        if table[c].nunique() > 1 and (table[c].dtype == float or table[c].nunique() <= 20)
    ]
    if not (covariates := covariates or usable[:6]):
        raise ValueError("The data have no covariate that varies between subjects.")
    etas = _etas(fit, 3 if len(table) < 100 else 1)
    figure, axes = grid(len(etas), len(covariates), (2.5, 1.9), sharex="col", sharey="row")
    for row, (name, eta) in zip(axes, etas.items()):
        row[0].set_ylabel(plain(f"eta_{name}"))
        for axis, column in zip(row, covariates):
            values = fit.data.column(column).iloc[fit.data.first_records].repeat(eta.shape[1])
            if is_measurement(values):
                dots(axis, values, eta.ravel(), BLUE)
                trend(axis, values, eta.ravel())
            else:
                levels = sorted(values.dropna().unique())
                boxes = [eta.ravel()[values == level] for level in levels]
                axis.boxplot(
                    boxes,
                    manage_ticks=False,
                    widths=0.5,
                    medianprops={"color": ORANGE},
                    flierprops={"ms": 2},
                )
                axis.set_xticks(
                    range(1, len(levels) + 1), [plain(label(level)) for level in levels]
                )
                axis.tick_params(
                    "x", labelrotation=30 * (sum(len(label(level)) for level in levels) > 20)
                )
            axis.axhline(0, color=INK, lw=0.8)
    for axis, column in zip(axes[-1], covariates):
        axis.set_xlabel(plain(column))
    return figure
