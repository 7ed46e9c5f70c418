"""Early refusals, and the warning for a result that fell short."""

from typing import Any

import numpy as np

from nlme_pymc.model.population import Population


class ConvergenceWarning(UserWarning):
    """A result that should not be relied on as it stands."""


class EstimationError(ValueError):
    """This model cannot be estimated on these data, or not from this start."""


# What a search or a bootstrap may pass over. Any other exception is a fault, and stops it.
NUMERICAL_FAILURES = (EstimationError, FloatingPointError, np.linalg.LinAlgError)


def require_finite(*matrices: np.ndarray) -> None:
    """SciPy would raise a plain ``ValueError`` for these."""
    if not all(np.isfinite(matrix).all() for matrix in matrices):
        raise EstimationError("The likelihood has no finite curvature here.")


def check_counts(**counts: Any) -> None:
    for name, value in counts.items():
        if value is not None and (not hasattr(value, "__index__") or value < 1):
            raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def interval_ends(ci_prob: float) -> list[float]:
    """The quantiles that bound an equal-tailed interval."""
    if not 0 < ci_prob < 1:
        raise ValueError(f"ci_prob must lie between 0 and 1, as in 0.9, not {ci_prob}.")
    return [0.5 - ci_prob / 2, 0.5 + ci_prob / 2]


def require_estimable(population: Population) -> None:
    """Refuse free numbers about which the data say nothing at all."""
    model, data = population.model, population.data
    if len(model.observations) > 1 and (absent := set(model.observations) - set(data.endpoints)):
        raise EstimationError(
            f"The data have no observations of {min(absent)!r}. Check the names in endpoints=, or "
            "remove it from observations=, with the part of the structure that only it reads."
        )
    for effect in population.effects + population.varying_effects:
        estimated = population.free[effect.places]
        constant = (effect.basis == effect.basis[:1]).all(axis=0)
        if not len(effect.places) or (constant & estimated).any():
            raise EstimationError(
                f"{effect.term.column} does not vary enough in these data for its effect on "
                f"{list(model.parameters)[effect.parameter]} to be estimated. Remove it, or fix it."
            )
