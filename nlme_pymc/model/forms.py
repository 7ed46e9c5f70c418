"""The calls that users make to write a covariate term."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from nlme_pymc.data.cells import label
from nlme_pymc.model.latent import Latent
from nlme_pymc.model.terms import (
    Categorical,
    HockeyStick,
    Linear,
    Power,
    Proportional,
    ProportionalHockeyStick,
    Term,
    Transformed,
)


def power(column: str, ref: float | None = None, **options: Any) -> Term:
    """``beta * log(column / ref)``: a power law on a log-normal parameter.

    Parameters
    ----------
    ref
        The value at which the effect is nil. The default is the median over subjects.
    fill
        What stands for a missing value: ``"ref"`` or a number. Without it, missing is an error.
    shared
        A name for the coefficient, ``beta_<shared>``, which all terms with that name share.
    at
        For a column that changes within subjects: ``"baseline"`` or ``"mean"`` takes one value for
        each subject. By default the effect follows the column.
    name
        The coefficient's whole name. By default a parameter's second term on one column has
        ``_2`` after the usual one, and so on.
    """
    return Power(column, ref, **options)


def linear(column: str, ref: float | None = None, **options: Any) -> Term:
    """``beta * (column - ref)``: exponential on a log-normal parameter. Options as in `power`."""
    return Linear(column, ref, **options)


def proportional(column: str, ref: float | None = None, **options: Any) -> Term:
    """A log-normal parameter times ``1 + beta * (column - ref)``, as in PsN. See `power`."""
    return Proportional(column, ref, **options)


def hockey_stick(
    column: str, ref: float | None = None, *, proportional: bool = False, **options: Any
) -> Term:
    """Like `linear`, or `proportional`, with one slope below ``ref`` and another above it."""
    return (ProportionalHockeyStick if proportional else HockeyStick)(column, ref, **options)


def transformed(
    column: str,
    function: Callable[[np.ndarray], np.ndarray],
    ref: float | None = None,
    **options: Any,
) -> Term:
    """``beta * (function(column) - function(ref))``, for a function of a NumPy array."""
    return Transformed(column, ref, function=function, **options)


def latent(name: str, levels: int = 2) -> Term:
    """A coefficient for each level but the first of a class that nobody observed: a mixture.

    The levels are numbered from 1, and their shares, ``share_<name>_2`` and so on, are estimated.
    Terms with one ``name`` on several parameters follow the same class.
    """
    return Latent(name, levels=levels)


def categorical(
    column: str,
    ref: Any = None,
    *,
    groups: Mapping[Any, Collection[Any]] | None = None,
    ordered: bool = False,
    **options: Any,
) -> Term:
    """A coefficient for each level but ``ref``, by default the commonest. See `power`.

    ``groups`` merges levels, as in ``{"low": [1, 2, 3]}``; those that it omits stay as they are.
    If ``ordered``, a level's coefficient is the step to it from its neighbour on the side of ``ref``,
    in the order of ``groups``, or else sorted.
    """
    members = {name: [own] if np.isscalar(own) else own for name, own in (groups or {}).items()}
    pairs = [(label(level), label(name)) for name, own in members.items() for level in own]
    if options.get("fill") is not None:
        options["fill"] = dict(pairs).get(label(options["fill"]), options["fill"])
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"A level of {column} is in two groups. Put each level in one.")
    return Categorical(column, ref, groups=tuple(pairs), ordered=ordered, **options)
