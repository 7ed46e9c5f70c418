"""Refuse a likelihood that jumps with a random effect: the usual stand-in for a mixture.

Gradients say nothing of what lies across such a jump, so a fit would settle on the wrong values.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import explicit_graph_inputs

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.switches import switch_levels
from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.inference.checks import EstimationError
from nlme_pymc.model.custom import Custom
from nlme_pymc.model.lowering import Graph, graph_of
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population

# Where a switch is sought, in omegas; and the halvings that then close in on it.
_GRID, _HALVINGS = np.linspace(-6, 6, 48), 40


@double_precision()
def _levels(model: Model) -> list[Graph]:
    """Functions of the parameters' entries and the regressors that are 0 where the model switches.
    Those that time or a state passes through, as at a lag, move smoothly with the parameters."""
    structure = model.trace.structure
    channels = dict(zip(model.trace.channels, structure.outputs, strict=True))
    graphs: list[Tensor] = [*structure.outputs, *structure.system.expressions]
    for endpoint, observation in model.observations.items():
        if isinstance(observation, Custom) or len(observation.arguments(endpoint)) > 1:
            inputs = [channels[name] for name in observation.arguments(endpoint)]
            inputs += [pt.dscalar() for _ in range(observation.n_inputs - len(inputs))]
            graphs.append(observation.distribution(inputs, dict.fromkeys(observation.sigmas, 1.0)))
    graphs, inputs = (
        [*graphs, *structure.parameters.values()],
        [*structure.phi, *structure.regressors],
    )
    levels = switch_levels(graphs, pt.dscalar(), [*structure.phi, *structure.parameters])
    levels = [clone_replace(level, dict(structure.parameters)) for level in levels]
    return [graph_of(x, inputs) for x in levels if set(explicit_graph_inputs([x])) <= set(inputs)]


def _jumps_at(level: Graph, population: Population, compiled: CompiledModel, entry: int) -> bool:
    """Whether any subject's likelihood differs across the level, as ``entry`` moves from its mean."""
    distribution, count = population.distribution(population.start), population.n_parameters
    first = population.segments.of_record[population.data.first_records]
    regressors, means = population.segments.regressors[first], distribution.means
    omega = np.sqrt(distribution.covariance.diagonal()[population.random == entry])
    direction = omega * (np.arange(population.size) == entry)

    def is_above(x: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        values = level(*np.moveaxis(x[..., :count], -1, 0), *regressors[subjects].T)
        return np.broadcast_to(values > 0, x.shape[:-1])

    with np.errstate(all="ignore"):
        sides = is_above(means + _GRID[:, None, None] * direction, np.arange(len(means)))
        steps, subjects = np.nonzero(sides[1:] != sides[:-1])
        ends = means[subjects] + _GRID[[steps, steps + 1], None] * direction
        for _ in range(_HALVINGS):
            middle = ends.mean(axis=0)
            is_past = is_above(middle, subjects) != sides[steps, subjects]
            ends[is_past.astype(int), np.arange(len(subjects))] = middle
    values = compiled.evaluate(ends, subjects, distribution.segments, structural=False)[0]
    # A wall, beyond which there is no likelihood, is no class.
    values = values[:, np.isfinite(values).all(axis=0)]
    return not np.allclose(values[0], values[1], rtol=1e-3, atol=1e-2)


def refuse_jumps(population: Population, compiled: CompiledModel) -> None:
    entries = population.random[population.random < population.n_parameters]
    for level in _levels(population.model) if len(entries) else ():
        for entry in entries:
            if _jumps_at(level, population, compiled, entry):
                name = population.labels[entry]
                raise EstimationError(
                    f"The model jumps as the random effect of {name} passes a threshold, which makes "
                    "it a mixture of subpopulations. Write it as one: take the switch out, and give "
                    "the parameter that differs a latent class, as in "
                    "model.with_effects(CL=nl.latent('group', levels=2))."
                )
