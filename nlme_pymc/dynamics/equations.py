"""What a structural function works with: ``doses`` and :func:`solve`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from nlme_pymc.compiler.source import Tensor


def scalar(value: Any, what: str) -> Tensor:
    """``value`` as one float64, with an error that says ``what`` was not one."""
    try:
        tensor = pt.as_tensor(np.float64(value) if isinstance(value, int | float) else value)
    except (TypeError, NotImplementedError, ValueError) as error:
        raise TypeError(f"{what} must be a number or a PyTensor expression: {value!r}.") from error
    if tensor.ndim != 0:
        raise ValueError(
            f"{what} must be one number. A structural function describes one subject at one time."
        )
    return tensor.astype("float64")


class Profile(NamedTuple):
    """A unit dose flows at ``height * density(time since it arrived / scale, shape)``.

    The flow's bulk is within about ``spread`` of ``scale``, and none is left after ``end``.
    """

    name: str
    density: Callable[[Tensor, Tensor], Tensor]
    scale: Tensor
    shape: Tensor
    height: Tensor
    spread: Tensor
    end: Tensor


@dataclass(frozen=True)
class Route:
    """How the doses with certain CMT values enter one state."""

    state: str
    compartments: tuple[float, ...] | None
    lag: Tensor
    bioavailability: Tensor
    duration: Tensor | None
    rate: Tensor | None
    zero_order: Tensor | None
    profile: Profile | None = None


@dataclass(frozen=True)
class Routes:
    """Routes of administration. They add up with ``+``."""

    routes: tuple[Route, ...] = ()

    def __add__(self, other: "Routes") -> "Routes":
        return Routes(self.routes + other.routes)


class Reading(NamedTuple):
    """What a symbol of the last dose stands for: its amount or its time, and among which CMT."""

    is_amount: bool
    compartments: tuple[float | str, ...] | None


class LastDose:
    """The latest dose record, ADDL and steady-state doses included, whatever route it takes.

    Before any dose, and after a reset, it is an amount of 0 at the first record or at that reset.
    """

    def __init__(self, compartments: tuple[float | str, ...] | None = None) -> None:
        self._compartments = compartments

    @cached_property
    def last_time(self) -> Tensor:
        """When it was given. No lag is added, so ``t - last_time`` is never negative."""
        return self._symbol("last_time", is_amount=False)

    @cached_property
    def last_amount(self) -> Tensor:
        """Its AMT, before any bioavailability."""
        return self._symbol("last_amount", is_amount=True)

    def _symbol(self, name: str, *, is_amount: bool) -> Tensor:
        own = ", ".join(c if isinstance(c, str) else f"{c:g}" for c in self._compartments or ())
        symbol = pt.dscalar(f"doses{f'.only({own})' * bool(own)}.{name}")
        symbol.tag.reading = Reading(is_amount, self._compartments)
        return symbol


class Doses(LastDose):
    """The subject's dose records, as a structural function receives them."""

    def only(self, cmt: int | str | Sequence[int | str]) -> LastDose:
        """``last_time`` and ``last_amount`` among the doses with this CMT, or one of these."""
        wanted = np.ravel(np.array(cmt, dtype=object)).tolist()
        if not wanted or not all(
            isinstance(c, str) or (isinstance(c, Real) and float(c) > 0) for c in wanted
        ):
            raise ValueError(
                f"doses.only takes CMT values, as in doses.only(cmt=1), not {cmt!r}. "
                "An empty CMT, or 0, counts as 1."
            )
        return LastDose(tuple(c if isinstance(c, str) else float(c) for c in wanted))

    def into(
        self,
        state: str,
        *,
        cmt: int | Sequence[int] | None = None,
        lag: Any = 0.0,
        bioavailability: Any = 1.0,
        duration: Any = None,
        rate: Any = None,
        zero_order: Any = None,
    ) -> Routes:
        """Send doses into a state.

        Parameters
        ----------
        cmt
            Take only the rows with this CMT, or one of these. An empty CMT, or 0, counts as 1.
        lag, bioavailability
            The delay, and the fraction that arrives. An infusion at a given rate keeps its rate,
            and one with a given duration keeps its duration.
        duration, rate
            For the rows with RATE=-2, and for those with RATE=-1.
        zero_order
            A duration over which every dose is spread, whatever its RATE.
        """
        optional = {"duration": duration, "rate": rate, "zero_order": zero_order}
        route = Route(
            state,
            None if cmt is None else tuple(np.ravel(cmt).astype(float).tolist()),
            scalar(lag, "lag"),
            scalar(bioavailability, "bioavailability"),
            **{name: x if x is None else scalar(x, name) for name, x in optional.items()},
        )
        return Routes((route,))


@dataclass(eq=False)
class Equation:
    """What a state variable carries: its rate of change, its start and the doses that enter it.

    ``steady`` is whether it goes to steady state, or None if the user has not said.
    """

    time: Tensor
    slope: Tensor
    initial: Tensor
    routes: tuple[Route, ...]
    siblings: list[Tensor] = field(repr=False)
    steady: bool | None = None
    is_clock: bool = False


def equation_of(variable: Tensor) -> Equation | None:
    """The equation of a state; None for any other variable."""
    equation: Equation | None = getattr(variable.tag, "equation", None)
    return equation


def solve(
    rhs: Callable[..., Mapping[str, Any]],
    t: Tensor,
    doses: Routes | None = None,
    *,
    initial: Mapping[str, Any] | None = None,
    steady: Sequence[str] | None = None,
) -> dict[str, Tensor]:
    """The states of a system of differential equations at time ``t``.

    Linear compartments are found and solved exactly; the rest is integrated. The right-hand side
    may use the results of another ``solve``, such as a concentration: all become one system.

    Parameters
    ----------
    rhs
        ``rhs(t, state1, state2, ...)`` returns each state's rate of change, by name.
    doses
        Routes, from ``doses.into(...)``.
    initial
        Values at the subject's first record and after a reset. The default is 0.
    steady
        The states that a steady-state dose (SS) brings to steady state. The others keep the values
        that they have at that record. By default, all go but those that only accumulate.

    Examples
    --------
    >>> def one_compartment(t, doses, V, CL):
    ...     x = solve(lambda t, central: {"central": -CL / V * central}, t, doses.into("central"))
    ...     return {"cp": x["central"] / V}
    """
    names = list(inspect.signature(rhs).parameters)[1:]
    if doses is not None and not isinstance(doses, Routes):
        raise TypeError(f"Say where the doses go, as in solve(rhs, t, doses.into({names[0]!r})).")
    routes, initial = doses.routes if doses else (), initial or {}
    states = {name: pt.dscalar(name) for name in names}
    slopes = rhs(t, **states)
    if not isinstance(slopes, Mapping) or set(slopes) != set(names):
        raise ValueError(f"rhs must return a dict with exactly its own states: {', '.join(names)}.")
    steady = [steady] if isinstance(steady, str) else steady
    for name in [*initial, *(steady or ()), *(route.state for route in routes)]:
        if name not in states:
            raise ValueError(f"{name!r} is not a state. The states of rhs: {', '.join(names)}.")
    for name, state in states.items():
        state.tag.equation = Equation(
            t,
            scalar(slopes[name], f"The rate of {name}"),
            scalar(initial.get(name, 0.0), f"The initial value of {name}"),
            tuple(route for route in routes if route.state == name),
            list(states.values()),
            None if steady is None else name in steady,
        )
    return states
