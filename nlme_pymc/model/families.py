"""Take a PyMC distribution apart, to build it again on other parameters or to write it down."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import pymc as pm
from pymc.distributions.distribution import Distribution, DistributionMeta, SymbolicRandomVariable
from pytensor.tensor.random.op import RandomVariable

from nlme_pymc.compiler.source import Tensor

# These have other distributions among their parameters.
_COMPOUND = ("Censored", "Truncated", "Mixture", "Hurdle")


def _from_parameters(kind: Any, *parameters: Any) -> Tensor:
    """What a distribution's own ``dist`` does once it has put its options in order."""
    return Distribution.dist.__func__(kind, parameters)


@cache
def _makers() -> dict[str, tuple[type, Callable[..., Tensor]]]:
    """By PyMC's name: the class of the operation, and what makes one from its parameters."""
    makers: dict[str, Any] = {}
    for name in pm.distributions.__all__:
        kind: Any = getattr(pm.distributions, name)
        if isinstance(kind, DistributionMeta) and "rv_op" in vars(kind):
            makers[name] = (vars(kind)["rv_type"], partial(_from_parameters, kind))
    hurdle = type(pm.HurdlePoisson.dist(0.5, 1.0).owner.op)
    makers["Hurdle"] = (hurdle, hurdle.rv_op)
    makers["Truncated"] = (makers["Truncated"][0], pm.Truncated.dist)
    return makers


def is_distribution(value: Any) -> bool:
    op = getattr(getattr(value, "owner", None), "op", None)
    return isinstance(op, RandomVariable | SymbolicRandomVariable)


class Family(NamedTuple):
    """One of PyMC's own distributions, with its parameters in the order of its operation.
    ``ranks`` are their numbers of axes for a single value."""

    name: str
    parameters: tuple[Any, ...]
    ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, distribution: Tensor) -> "Family | None":
        """None for a ``pm.CustomDist``, and for whatever holds one."""
        node = distribution.owner
        name = next((name for name, (kind, _) in _makers().items() if kind is type(node.op)), None)
        if name is None:
            return None
        if name == "Truncated":
            base = node.op.base_rv_op.make_node(*node.inputs[:-2]).default_output()
            parts, ranks = [base, *node.inputs[-2:]], [0, 0, 0]
        else:
            parts, ranks = list(node.op.dist_params(node)), node.op.ndims_params
        if name in _COMPOUND:
            inner = slice(1) if name in ("Censored", "Truncated") else slice(1, None)
            parts[inner] = map(cls.of, parts[inner])
        return None if any(part is None for part in parts) else cls(name, (*parts,), (*ranks,))

    def mapped(self, function: Callable[[Any], Any]) -> "Family":
        """With ``function`` applied to each parameter that is no distribution itself."""
        parts = (
            p.mapped(function) if isinstance(p, Family) else function(p) for p in self.parameters
        )
        return self._replace(parameters=tuple(parts))

    @property
    def leaves(self) -> list[Any]:
        return [x for p in self.parameters for x in (p.leaves if isinstance(p, Family) else [p])]

    def built(self) -> Tensor:
        parts = (part.built() if isinstance(part, Family) else part for part in self.parameters)
        return _makers()[self.name][1](*parts)
