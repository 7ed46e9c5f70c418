"""Doses that are released over time, each along a density of its own.

The flow is the sum over all doses so far, so doses that overlap are as exact as a single one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import pytensor.tensor as pt

from nlme_pymc.compiler.pointers import FLOAT, FLOATS, INTEGER
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Source, Tensor, derivatives
from nlme_pymc.compiler.tangents import Place
from nlme_pymc.dynamics.equations import Profile, Routes, scalar

# A dose has ended when the share of it that is left is exp(-_FOLDS), about 1e-11.
_FOLDS = 25.0
# As a share of the scale. A Weibull rate can be infinite at 0, so it is rounded off within this.
_ONSET = 1e-6


def _weibull_density(x: Tensor, shape: Tensor) -> Tensor:
    """The slope of ``1 - exp(-x * r ** (shape - 1))``, which still goes from 0 to exactly 1."""
    r_squared = x * x + _ONSET**2
    log_power = (shape - 1) / 2 * pt.log(r_squared)
    return pt.exp(log_power - x * pt.exp(log_power)) * (shape * x * x + _ONSET**2) / r_squared


def weibull_profile(scale: Tensor, shape: Tensor) -> Profile:
    scale, shape = scalar(scale, "The Weibull scale"), scalar(shape, "The Weibull shape")
    end = scale * _FOLDS ** (1 / shape)
    return Profile("weibull", _weibull_density, scale, shape, 1 / scale, scale / shape, end)


def _transit_density(x: Tensor, n: Tensor) -> Tensor:
    """It is 1 at the mean, so that no power overflows however long the chain."""
    return pt.exp(n * pt.log(x + 1e-100) - (n + 1) * (x - 1))


def transit_profile(mean: Tensor, n: Tensor) -> Profile:
    """A gamma density of shape ``n + 1``."""
    mean, n = scalar(mean, "The mean transit time"), scalar(n, "The number of compartments")
    shape = n + 1
    height = pt.exp(shape * (pt.log(shape) - 1) - pt.gammaln(shape)) / mean
    # Bernstein's bound on the tail.
    end = mean * (1 + pt.sqrt(2 * _FOLDS / shape) + _FOLDS / shape)
    return Profile("transit", _transit_density, mean, n, height, mean / pt.sqrt(shape), end)


def released(routes: Routes, profile: Profile) -> Tensor:
    """The flow out of the one route's state, which hands on each dose along ``profile``."""
    (route,) = routes.routes
    flow = pt.dscalar(f"{profile.name}_flow")
    flow.tag.route = replace(route, profile=profile)
    return flow


@cache
@double_precision()
def compile_profile(density: Callable[[Tensor, Tensor], Tensor], size: int) -> int:
    """A function for one dose: its flow and, if asked, the rate of change of that, as duals with
    ``size`` derivatives."""
    time, *numbers = (pt.dscalar() for _ in range(5))
    start, height, scale, shape = numbers
    flow = height * density((time - start) / scale, shape)
    places = {number: Place("release", k) for k, number in enumerate(numbers)}
    source = Source("time, release, clock, changes, out, width")
    source.bind({time: "time"} | {x: f"release[{k} * width]" for x, (_, k) in places.items()})

    def write(k: int, value: Tensor) -> None:
        source.line(f"out[{k} * width] = {source.values([value], chain_rule=k > 0)[0]}")
        with source.block("if width > 1"):
            inputs = places | {time: Place("clock", 0)}
            source.tangents(inputs, {Place("out", k): value}, size, finite=k > 0)

    write(0, flow)
    with source.block("if changes"):
        write(1, derivatives(flow, [time])[0])
    source.line("return 0.0")
    return source.compile((FLOAT, FLOATS, FLOATS, INTEGER, FLOATS, INTEGER))
