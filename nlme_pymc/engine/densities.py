"""Compile the observation models' log densities, built by ``pm.logp``, into one function."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pytensor.tensor as pt
from pytensor.graph.rewriting.utils import rewrite_graph

from nlme_pymc.compiler.keys import graph_key
from nlme_pymc.compiler.pointers import FLOATS, INTEGER
from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Source, Tensor, derivatives, steady_parts
from nlme_pymc.engine.kernels.likelihood import OBSERVATION_SIZE
from nlme_pymc.model.model import Model
from nlme_pymc.model.observations import Linked, Row
from nlme_pymc.model.priors import unchecked
from nlme_pymc.model.tracing import Trace
from nlme_pymc.model.unrolling import without_arrays


class Case(NamedTuple):
    """Observations that share one formula."""

    endpoint: str
    kind: int


class _Symbols(NamedTuple):
    """``row`` follows the columns of the engine's observations, and ``linked`` are the channels at
    the linked one. ``sigmas`` are the exponentials of those entries of x."""

    row: list[Tensor]
    channels: list[Tensor]
    linked: list[Tensor]
    sigmas: list[Tensor]

    @property
    def of_observation(self) -> list[Tensor]:
        return [*self.row, *self.channels, *self.linked]


@double_precision()
def _graphs(model: Model, cases: Sequence[Case]) -> tuple[_Symbols, list[Tensor]]:
    names, models = model.trace.channels, model.observations
    channels, earlier = ({name: pt.dscalar(name) for name in names} for _ in range(2))
    sigmas = {k: {key: pt.dscalar(key) for key in o.sigmas} for k, o in models.items()}
    row, densities = [pt.dscalar() for _ in range(OBSERVATION_SIZE)], []
    _, value, limit, _, *link = row
    for endpoint, kind in cases:
        observation = models[endpoint]
        inputs = [channels[name] for name in observation.arguments(endpoint)]
        if source := observation.source(endpoint):
            theirs = [earlier[name] for name in models[source].arguments(source)]
            linked = Linked(models[source], theirs, sigmas[source], *link)
            inputs = observation.given(inputs, sigmas[endpoint], linked)
        density = observation.log_likelihood(kind, Row(value, limit, inputs), sigmas[endpoint])
        if density.ndim:
            raise ValueError(f"The distribution of {endpoint!r} must be that of a single number.")
        densities.append(density)
    flat = [sigma for group in sigmas.values() for sigma in group.values()]
    return _Symbols(row, [*channels.values()], [*earlier.values()], flat), densities


def _stabilised(density: Tensor, symbols: _Symbols) -> Tensor:
    """An invalid parameter gives -inf, and ``log(sigmoid(x))`` and its like do not overflow."""
    density = without_arrays(unchecked(density), [*symbols.of_observation, *symbols.sigmas])
    return rewrite_graph(density, include=("canonicalize", "stabilize"))


def _write_case(
    source: Source,
    symbols: _Symbols,
    density: Tensor,
    by_sigma: dict[int, Tensor],
) -> None:
    source.line(f"total += {source.values([density])[0]}")
    for k, partial in by_sigma.items():
        source.line(f"s{k} += {source.values([partial * symbols.sigmas[k]], chain_rule=True)[0]}")
    with source.block("if width > 1"):
        for array, inputs in (("now", symbols.channels), ("before", symbols.linked)):
            for k, partial in derivatives(density, inputs).items():
                (name,) = source.values([partial], chain_rule=True)
                with source.block("for w in range(width - 1)"):
                    source.line(f"out[w] += times({name}, {array}[{k} * width + 1 + w])")


@double_precision()
def _generate(symbols: _Symbols, densities: list[Tensor]) -> int:
    source = Source("rows, count, table, width, x, n_structural, out")
    n_channels, sums = len(symbols.channels), range(len(symbols.sigmas))
    source.bind(
        {sigma: f"math.exp(x[n_structural + {k}])" for k, sigma in enumerate(symbols.sigmas)}
    )
    source.line(" = ".join(["total", *(f"s{k}" for k in sums), "0.0"]))
    with source.block("for w in range(n_structural)"):
        source.line("out[w] = 0.0")
    densities = [_stabilised(density, symbols) for density in densities]
    by_sigma = [derivatives(density, symbols.sigmas) for density in densities]
    # What depends on the residual errors alone is computed once, before the rows.
    for density, partials in zip(densities, by_sigma):
        for graphs, chain_rule in (([density], False), ([*partials.values()], True)):
            for part in steady_parts(graphs, symbols.of_observation):
                source.values([part], chain_rule=chain_rule)
    with source.block("for j in range(count)"):
        source.line(f"row = at(rows, j * {OBSERVATION_SIZE})")
        source.line(f"now = at(table, j * {n_channels} * width)")
        source.line(f"before = at(now, -int(row[3]) * {n_channels} * width)")
        source.bind({variable: f"row[{k}]" for k, variable in enumerate(symbols.row)})
        for array, inputs in (("now", symbols.channels), ("before", symbols.linked)):
            source.bind({variable: f"{array}[{k} * width]" for k, variable in enumerate(inputs)})
        for case, density in enumerate(densities):
            with source.block(f"if row[0] == {case}" if len(densities) > 1 else "if True"):
                _write_case(source, symbols, density, by_sigma[case])
    for k in sums:
        source.line(f"out[n_structural + {k}] = s{k}")
    source.line("return total")
    return source.compile((FLOATS, INTEGER, FLOATS, INTEGER, FLOATS, INTEGER, FLOATS))


_BY_TRACE: WeakKeyDictionary[Trace, dict[tuple[Case, ...], int]] = WeakKeyDictionary()
_BY_GRAPH: dict[Any, int] = {}


def compile_densities(model: Model, cases: tuple[Case, ...]) -> int:
    """The address of ``f(rows, count, table, width, x, n_structural, out)``.

    It returns the rows' log-likelihood, and writes its derivatives in ``x``: in the structural
    entries from the table's duals, and in the log residual errors that follow them.
    """
    known = _BY_TRACE.setdefault(model.trace, {})
    if cases not in known:
        symbols, densities = _graphs(model, cases)
        inputs = [*symbols.of_observation, *symbols.sigmas]
        key = (graph_key(inputs, densities), len(symbols.sigmas))
        if key not in _BY_GRAPH:
            _BY_GRAPH[key] = _generate(symbols, densities)
        known[cases] = _BY_GRAPH[key]
    return known[cases]
