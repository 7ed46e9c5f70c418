"""Observation models that users write as functions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pytensor.tensor as pt
from pymc.distributions.custom import default_not_implemented

from nlme_pymc.compiler.precision import double_precision
from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.model.formulas import bound_arguments
from nlme_pymc.model.observations import Linked, Observation, Values
from nlme_pymc.model.snapshot import Snapshot

_HISTORY = ("previous", "previous_time")


@dataclass(frozen=True)
class Custom(Observation):
    """A user's function, whose arguments bind by name. ``history`` are those that it takes of the
    endpoint's previous observation."""

    function: Callable[..., Tensor]
    names: tuple[str, ...]
    history: tuple[str, ...] = ()
    snapshot: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "snapshot", self.snapshot or Snapshot(self.function))

    def arguments(self, endpoint: str) -> tuple[str, ...]:
        return self.names

    def source(self, endpoint: str) -> str | None:
        return endpoint if self.history else None

    @property
    def feeds_back(self) -> bool:
        return "previous" in self.history

    @property
    def first_value(self) -> float:
        argument = inspect.signature(self.function).parameters.get("previous")
        return 0.0 if argument is None or argument.default is argument.empty else argument.default

    def given(self, inputs: list[Any], sigmas: Values, linked: Linked) -> list[Any]:
        known = dict(zip(_HISTORY, (linked.value, linked.time), strict=True))
        return [*inputs, *(known[name] for name in self.history)]

    @property
    def n_inputs(self) -> int:
        return len(self.names) + len(self.history)

    @double_precision()
    def distribution(self, inputs: list[Tensor], sigmas: Values) -> Tensor:
        distribution = self.snapshot(**dict(zip(self.names + self.history, inputs, strict=True)))
        if getattr(distribution, "owner", None) is None:
            raise TypeError(
                f"An observation model returned {distribution!r}. It must return a PyMC "
                "distribution made with .dist, as in pm.Poisson.dist(rate)."
            )
        return distribution

    @cached_property
    def can_be_drawn(self) -> bool:
        """A ``pm.CustomDist`` may have been given a density alone."""
        op = self.distribution([pt.dscalar() for _ in range(self.n_inputs)], {}).owner.op
        return getattr(getattr(op, "_random_fn", None), "func", None) is not default_not_implemented

    def describe(self, endpoint: str) -> str:
        name = name_of(self.function).strip("<>")
        return f"{name}({', '.join(self.names + self.history)})"


def as_observation(endpoint: str, declared: Any, available: Values) -> Observation:
    if isinstance(declared, Observation):
        return declared.bound(endpoint, available)
    if not callable(declared):
        raise TypeError(
            f"The observation model of {endpoint!r} is {declared!r}. Use nl.error(...), or a "
            "function that returns a PyMC distribution, as in lambda rate: pm.Poisson.dist(rate)."
        )
    names = bound_arguments(declared, {*available, *_HISTORY})
    history = tuple(name for name in names if name in _HISTORY and name not in available)
    own = tuple(name for name in names if name not in history)
    return Custom(declared, own, history)
