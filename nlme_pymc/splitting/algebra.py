"""The little algebra on expressions that splitting a model needs."""

from collections.abc import Callable, Container, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyvander2d
from scipy import special

from nlme_pymc.model.expressions import ZERO, Expression, apply, names_in, number, walk

# With these, the Student t's log density is right to 0.001 within four standard normal deviations.
_T_DEGREE, _T_SCALE = 6, 9.0


@cache
def _t_coefficients() -> np.ndarray:
    z, inverse = np.meshgrid(np.linspace(0.05, 8, 60), np.linspace(0.005, 1, 30))
    t = special.stdtrit(1 / inverse, special.ndtr(-z))
    stretch = np.log1p(t**2 * inverse) / (z**2 * inverse)
    powers = polyvander2d((z**2 / (z**2 + _T_SCALE)).ravel(), inverse.ravel(), [_T_DEGREE] * 2)
    found = np.linalg.lstsq(powers * inverse.reshape(-1, 1), stretch.ravel() - 1)[0]
    return np.asarray(found.reshape(_T_DEGREE + 1, -1))


def _polynomial(coefficients: Sequence[Expression], x: Expression) -> Expression:
    total = ZERO
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def student_t(z: Expression, degrees: Expression) -> Expression:
    """The Student t with the same tail probability as the standard normal z, for 1 degree or more.

    ``degrees * log(1 + t**2 / degrees)`` is nearly z**2. What is left is a polynomial, fitted to
    SciPy's quantiles, so the whole is quick and has a derivative in the degrees.
    """
    square, inverse = apply("sqr", z), apply("reciprocal", degrees)
    rows = [_polynomial([*map(number, row)], inverse) for row in _t_coefficients()]
    stretch = _polynomial(rows, square / (square + _T_SCALE)) * inverse + 1
    exponent = square * stretch * inverse + 1e-12
    return z * apply("sqrt", stretch * apply("expm1", exponent) / exponent)


def is_smooth(*values: Expression) -> bool:
    """Whether what holds of these at a few points of either sign holds everywhere: they have no floor,
    cap or switch."""
    smooth = {"name", "number", "add", "sub", "neg", "mul", "true_div", "reciprocal", "sqr", "sqrt"}
    return all(
        part.op in smooth | {"pow", "exp", "log"}
        or (part.op == "abs" and not part.operands[0].operands)
        for part in walk(values)
    )


class Monomial(NamedTuple):
    weight: float
    factors: tuple[Expression, ...]

    @property
    def expression(self) -> Expression:
        return apply("mul", self.weight, *self.factors)

    def times(self, other: "Monomial") -> "Monomial":
        return Monomial(self.weight * other.weight, self.factors + other.factors)

    def without(self, factor: Expression) -> "Monomial":
        k = self.factors.index(factor)
        return self._replace(factors=self.factors[:k] + self.factors[k + 1 :])


def total(monomials: Sequence[Monomial]) -> Expression:
    return apply("add", *(monomial.expression for monomial in monomials))


class Expander:
    """Writes expressions as sums of products. A sum that has none of the ``unknowns`` in it, such as
    ``WT - 70``, stays one factor. ``is_positive`` says of a name, or of such a factor, that it is."""

    def __init__(self, unknowns: Container[str], is_positive: Callable[[Expression], bool]) -> None:
        self._unknowns, self._is_positive = unknowns, is_positive

    def _is_known(self, value: Expression) -> bool:
        return not any(name in self._unknowns for name in names_in(value))

    def terms(self, value: Expression) -> list[Monomial]:
        op, operands = value.op, value.operands
        if op == "number":
            return [Monomial(value.value, ())] * bool(value.value)
        if self._is_known(value):
            return [Monomial(1.0, (value,))]
        if op in ("add", "sub", "neg"):
            signs = {"add": [1.0] * len(operands), "sub": [1.0, -1.0], "neg": [-1.0]}[op]
            return [
                m.times(Monomial(s, ())) for s, x in zip(signs, operands) for m in self.terms(x)
            ]
        if op in ("mul", "true_div"):
            parts = operands if op == "mul" else (operands[0], apply("reciprocal", operands[1]))
            product = [Monomial(1.0, ())]
            for part in parts:
                product = [left.times(right) for left in product for right in self.terms(part)]
            return product if len(product) <= 1000 else [Monomial(1.0, (value,))]
        if op == "log" and self.is_positive(operands[0]):
            return self.log_terms(operands[0])
        return [Monomial(1.0, (value,))]

    def log_terms(self, value: Expression) -> list[Monomial]:
        """Those of the logarithm of a positive value."""
        op, operands = value.op, value.operands
        if op == "exp":
            return self.terms(operands[0])
        if op == "pow" and self.is_positive(operands[0]):
            return [
                a.times(b) for a in self.log_terms(operands[0]) for b in self.terms(operands[1])
            ]
        if op in ("mul", "true_div") and not self._is_known(value):
            signs = [1.0] * len(operands) if op == "mul" else [1.0, -1.0]
            pairs = zip(signs, operands, strict=True)
            return [m.times(Monomial(sign, ())) for sign, x in pairs for m in self.log_terms(x)]
        logarithm = apply("log", value)
        return self.terms(logarithm) if logarithm.op == "number" else [Monomial(1.0, (logarithm,))]

    def is_positive(self, value: Expression) -> bool:
        """Whether it is, whatever values the unknowns take within their ranges."""
        if value.op in ("exp", "sigmoid", "softplus"):
            return True
        if value.op == "name" or self._is_known(value):
            return self._is_positive(value)
        if value.op in ("add", "mul", "true_div", "sqrt", "sqr", "reciprocal"):
            return all(map(self.is_positive, value.operands))
        return value.op == "pow" and self.is_positive(value.operands[0])
