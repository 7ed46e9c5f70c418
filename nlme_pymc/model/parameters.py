"""Individual parameters, each normal on its own transformed scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from pytensor.graph.basic import Variable

from nlme_pymc.model.graph import LINKS


class Fixed(float):
    """A model's number that is not estimated. What is computed from it is a plain number."""

    def __repr__(self) -> str:
        return f"fixed({float(self)!r})"


class Auto(NDArrayOperatorsMixin, float):  # type: ignore[misc]
    """A model's starting value that is still to be found from the data."""

    __hash__ = float.__hash__

    def __repr__(self) -> str:
        return "auto"

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        plain = [float(x) if isinstance(x, Auto) else x for x in inputs]
        result = getattr(function, method)(*plain, **options)
        if np.asarray(result).dtype != bool:
            raise ValueError("nl.auto has no value to compute with. Give a number in its place.")
        return result


class Marked(NDArrayOperatorsMixin):
    """``nl.fixed(...)`` or ``nl.auto``, on its way into a model. Arithmetic keeps a number fixed.

    It is no float, because ``math.sqrt`` and its like would then drop the mark unseen.
    """

    def __init__(self, value: Fixed | Auto) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __float__(self) -> float:
        raise ValueError(
            f"nl.{self!r} would become a plain number here. Compute with plain numbers, and mark "
            "the result, as in nl.fixed(math.sqrt(0.09))."
        )

    def __int__(self) -> int:
        return int(float(self))

    __trunc__ = __int__

    def __round__(self, digits: int | None = None) -> Any:
        return fixed(round(+self.value, digits))

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        values = [x.value if isinstance(x, Marked) else x for x in inputs]
        if function in (np.equal, np.not_equal) and not all(isinstance(x, Real) for x in values):
            return function is np.not_equal
        result = getattr(function, method)(*values, **options)
        return result if isinstance(result, np.bool_ | Variable) else fixed(result)


auto: Any = Marked(Auto(1.0))


def fixed(value: float) -> Any:
    """Freeze a number: a typical value, an omega, a coefficient or a residual error."""
    value = number(value, "A fixed value")
    if isinstance(value, Auto):
        raise ValueError("A number that is left to nl.auto has no value to fix yet. Give it one.")
    return Marked(Fixed(value))


def number(value: Any, what: str) -> float:
    """A finite float that remembers whether it is fixed."""
    value = value.value if isinstance(value, Marked) else value
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{what} must be a finite number, not {value!r}.")
    return value if isinstance(value, Fixed | Auto) else float(value)


def constant(value: Any, what: str) -> float:
    """A finite float that is never estimated, such as a bound."""
    value = number(value, what)
    if isinstance(value, Auto):
        raise ValueError(f"{what} cannot be nl.auto. Give it a number.")
    return float(value)


@dataclass(frozen=True)
class Scale:
    """The transformation ``h`` that makes a parameter normal, and the range that it maps from.

    A ``shifted`` parameter has one bound, and its distance from that is log-normal. A ``logarithm``
    is normal, and known to be the logarithm of what the equations use.
    """

    family: Literal["normal", "lognormal", "logitnormal", "probitnormal", "shifted", "logarithm"]
    lower: float = -math.inf
    upper: float = math.inf

    @property
    def is_unbounded(self) -> bool:
        return self.family in ("normal", "logarithm")

    @property
    def is_logarithmic(self) -> bool:
        """Whether a step on this scale multiplies what the equations use."""
        return self.family in ("lognormal", "logarithm")

    def natural(self, phi: Any) -> Any:
        """The inverse of ``h``, on tensors or on arrays."""
        if self.is_unbounded:
            return phi
        if self.family == "shifted":
            bound, side = self._bound
            return bound + side * LOG.natural(side * phi)
        value = LINKS[self.family].inverse(phi)
        if self.family == "lognormal":
            return value
        return self.lower + (self.upper - self.lower) * value

    def transformed(self, value: Any) -> Any:
        if self.is_unbounded:
            return value
        if self.family == "shifted":
            bound, side = self._bound
            return side * LOG.transformed(side * (value - bound))
        if self.family != "lognormal":
            value = (value - self.lower) / (self.upper - self.lower)
        return LINKS[self.family].forward(value)

    @property
    def _bound(self) -> tuple[np.float64, np.float64]:
        bound, side = (self.lower, 1) if self.upper == math.inf else (self.upper, -1)
        return np.float64(bound), np.float64(side)

    def describe(self, name: str) -> str:
        if self.is_unbounded:
            return name
        if self.family == "shifted":
            above = self.upper == math.inf
            return f"log({name} - {self.lower:g})" if above else f"-log({self.upper:g} - {name})"
        function = self.family.removesuffix("normal")
        if function != "log" and (self.lower, self.upper) != (0, 1):
            return f"{function}({name}; {self.lower:g}, {self.upper:g})"
        return f"{function}({name})"


LOG = Scale("lognormal", 0.0)
IDENTITY = Scale("normal")


def scale_between(lower: Any, upper: Any) -> Scale:
    """A logit, or what it tends to as a bound goes to infinity."""
    lower = lower if lower == -math.inf else constant(lower, "lower")
    upper = upper if upper == math.inf else constant(upper, "upper")
    if (lower, upper) == (LOG.lower, LOG.upper):
        return LOG
    family: Any = ("normal", "shifted", "logitnormal")[math.isfinite(lower) + math.isfinite(upper)]
    return Scale(family, lower, upper)


type Typical = float | Callable[..., Any]


@dataclass(frozen=True)
class Parameter:
    """``h(psi) = h(typical) + h(formula) + covariate effects + eta + kappa``.

    ``omega`` is the standard deviation of ``eta``, between subjects, and ``iov`` that of ``kappa``,
    between one subject's occasions. Either may be 0, and ``typical`` or ``formula`` may be absent.
    ``typical_scale`` takes the place of ``h`` for a typical value that is stated on another scale.
    """

    scale: Scale
    typical: float | None
    omega: float
    iov: float = 0.0
    formula: Callable[..., Any] | None = None
    typical_scale: Scale | None = None

    def __post_init__(self) -> None:
        for name in self.fields:
            object.__setattr__(self, name, number(getattr(self, name), f"A parameter's {name}"))
        scale = self.scale_of_typical
        if self.typical is not None and not scale.lower < self.typical < scale.upper:
            raise ValueError(
                f"A {scale.family} parameter lies between {scale.lower:g} and "
                f"{scale.upper:g}, ends excluded, so it cannot be {self.typical:g}."
            )
        given = [self.omega, self.iov, *[self.typical] * (self.scale != LOG)]
        if any(isinstance(value, Auto) for value in given):
            raise ValueError("Only a log-normal parameter's typical value can be nl.auto.")
        if min(self.omega, self.iov) < 0:
            raise ValueError("omega and iov are standard deviations: give 0 or more.")

    @classmethod
    def declared(cls, scale: Scale, typical: Typical, omega: float, iov: float) -> Self:
        if callable(typical):
            return cls(scale, None, omega, iov, typical)
        return cls(scale, number(typical, "A parameter's typical"), omega, iov)

    @property
    def scale_of_typical(self) -> Scale:
        return self.typical_scale or self.scale

    @property
    def fields(self) -> tuple[str, ...]:
        """Those that hold a number."""
        return ("omega", "iov") if self.typical is None else ("typical", "omega", "iov")


def lognormal(
    typical: Typical = auto, *, omega: float = 1.0, iov: float = 0.0, lower: float = 0.0
) -> Parameter:
    """A parameter whose distance above ``lower`` is log-normal, with standard deviation ``omega``.

    Without ``typical``, a parameter of the pharmacokinetic library starts from the data. It may be
    a function, whose arguments bind by name to other parameters and to regressors.
    """
    return Parameter.declared(
        scale_between(constant(lower, "lower"), math.inf), typical, omega, iov
    )


def normal(typical: Typical, *, omega: float | None = None, iov: float = 0.0) -> Parameter:
    """A normal parameter. ``omega`` defaults to the size of ``typical``, or else to 1."""
    if omega is None:
        size = 0.0 if callable(typical) else constant(typical, "A normal parameter's typical value")
        omega = abs(size) or 1.0
    return Parameter.declared(IDENTITY, typical, omega, iov)


def logitnormal(
    typical: Typical, *, omega: float = 1.0, iov: float = 0.0, lower: float = 0.0, upper: float = 1.0
) -> Parameter:  # fmt: skip
    """A parameter between ``lower`` and ``upper`` whose logit is normal.

    If one bound is infinite, the distance from the other is log-normal.
    """
    return Parameter.declared(scale_between(lower, upper), typical, omega, iov)


def probitnormal(
    typical: Typical, *, omega: float = 1.0, iov: float = 0.0, lower: float = 0.0, upper: float = 1.0
) -> Parameter:  # fmt: skip
    """A parameter between ``lower`` and ``upper`` whose probit is normal."""
    scale = Scale("probitnormal", constant(lower, "lower"), constant(upper, "upper"))
    return Parameter.declared(scale, typical, omega, iov)


def as_parameter(name: str, declared: Any) -> Parameter:
    declared = declared.value if isinstance(declared, Marked) else declared
    if isinstance(declared, Fixed):
        return Parameter(LOG if declared > 0 else IDENTITY, declared, 0.0)
    if not isinstance(declared, Parameter):
        raise TypeError(
            f"Parameter {name!r} is {declared!r}. Declare it with nl.lognormal, nl.normal, "
            "nl.logitnormal or nl.probitnormal, or freeze it with nl.fixed."
        )
    return declared
