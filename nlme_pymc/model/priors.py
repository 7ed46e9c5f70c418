"""A prior on one number, as a function that the estimator can call."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.distributions.transforms import _default_transform
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.model.families import Family, is_distribution
from nlme_pymc.model.lowering import SCALAR, Graph, evaluate


def unchecked(density: Tensor) -> Tensor:
    """An invalid parameter gives -inf, where PyMC's graph would raise."""
    checks: Any = dfs_rewriter(local_check_parameter_to_ninf_switch)
    return rewrite_graph(density, include=(), custom_rewrite=checks, clone=True)


@double_precision()
def support_of(distribution: Tensor, transform: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the range to which PyMC's samplers keep a variable, by default with its usual
    ``transform``."""
    node = distribution.owner
    transform = transform or _default_transform(node.op, distribution)
    ends = [pt.as_tensor(np.float64(end)) for end in (-math.inf, math.inf)]
    if transform is not None:
        ends = [transform.backward(end, *node.inputs) for end in ends]
    lower, upper = map(evaluate, ends)
    return np.minimum(lower, upper), np.maximum(lower, upper)


def middle_of(distribution: Tensor) -> np.ndarray:
    """PyMC's usual start; but for a log-normal the median, since its mean can lie far out."""
    if (family := Family.of(distribution)) and family.name == "LogNormal":
        return np.asarray(np.exp(evaluate(family.parameters[0])))
    return evaluate(support_point(distribution))


class Prior:
    """An unnamed PyMC distribution, checked. ``name`` is for messages."""

    def __init__(self, name: str, distribution: Any) -> None:
        self.name, self.distribution = name, distribution
        if not is_distribution(distribution) or distribution.name is not None:
            raise TypeError(
                f"The prior for {name!r} must be an unnamed PyMC distribution, as in "
                "pm.Normal.dist(0, 1). To hold a number still, use model.fix(...)."
            )
        if distribution.ndim or not distribution.dtype.startswith("float"):
            raise ValueError(f"The prior for {name!r} must be of one continuous number.")
        if any(map(is_distribution, ancestors([pm.logp(distribution, 0.5, warn_rvs=False)]))):
            raise ValueError(f"The prior for {name!r} has a random parameter. Give it numbers.")
        if not np.isfinite(self.log_density(self.middle)):
            raise ValueError(f"The prior for {name!r} has no density. Check its parameters.")

    @cached_property
    def log_density(self) -> Graph:
        return Graph(lambda x: unchecked(pm.logp(self.distribution, x)).astype("float64"), SCALAR)

    @cached_property
    def derivatives(self) -> tuple[Graph, Graph]:
        """The first and the second of the log density."""
        first = self.log_density.partial(0)
        return first, first.partial(0)

    @cached_property
    def support(self) -> tuple[float, float]:
        lower, upper = support_of(self.distribution)
        return float(lower), float(upper)

    @cached_property
    def middle(self) -> float:
        return float(middle_of(self.distribution))

    def reaches_outside(self, lower: float, upper: float) -> bool:
        return self.support[0] < lower or self.support[1] > upper

    @property
    def is_flat(self) -> bool:
        return isinstance(self.distribution.owner.op, pm.Flat.rv_type | pm.HalfFlat.rv_type)

    def log_mass(self, lower: float, upper: float) -> float:
        """The log probability of a number's range, by which a truncated density is divided."""
        if self.is_flat or not self.reaches_outside(lower, upper):
            return 0.0
        try:
            below, within = (np.exp(self._log_cdf(end)) for end in (lower, upper))
        except NotImplementedError:
            below = within = np.nan
        if not within - below > 0:
            raise ValueError(
                f"{self.name} lies between {lower:g} and {upper:g}, and its prior cannot be cut to "
                "that range. Give one that lies within it."
            )
        return float(np.log(within - below))

    def _log_cdf(self, end: float) -> float:
        if math.isinf(end):
            return min(end, 0.0)
        return float(evaluate(pm.logcdf(self.distribution, np.float64(end))))

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "distribution": self.distribution}

    def __repr__(self) -> str:
        return pm.printing.str_for_dist(self.distribution).split("~")[-1].strip()
