"""Read a posterior's draws as those of a model's numbers."""

import re
from typing import Any

import numpy as np
import xarray as xr

from nlme_pymc.data.records import Data
from nlme_pymc.model.model import Model
from nlme_pymc.model.names import variable_name
from nlme_pymc.model.population import Population
from nlme_pymc.model.term_text import TERM_DIMENSION, with_labelled_terms

# How population numbers are named. A posterior may also hold variables of the user's own.
_NUMBER = re.compile(
    r".+_pop|(beta|omega|iov|corr|share|sigma|tau|df|dispersion|step\d+)_.+(?<!__)"
)
# Vehtari and others (2021) ask for an effective size of 100 for each of four chains. Short chains of
# that worth often pass their R-hat of 1.01 by chance.
_LEAST_ESS, _MOST_R_HAT = 400, 1.02


def posterior_of(uncertainty: Any) -> xr.Dataset:
    if not isinstance(uncertainty, xr.DataTree) or "posterior" not in uncertainty.children:
        raise TypeError(
            "uncertainty= takes True, False, a method such as 'sir', a bootstrap, or the whole result "
            f"of pm.sample, with its posterior group, not this {type(uncertainty).__name__}."
        )
    return uncertainty["posterior"].to_dataset()


def refuse_surplus(posterior: xr.Dataset, model: Model) -> None:
    """Raise if the posterior has a population number that ``model`` lacks or holds fixed."""
    values: dict[Any, float] = {variable_name(name): v for name, v in model.values.items()}
    held = set(map(variable_name, model.fixed))
    surplus = [
        name
        for name, draws in posterior.items()
        if set(draws.dims) <= {"chain", "draw", "sample"}
        and _NUMBER.fullmatch(str(name))
        and (name not in values or (name in held and not np.allclose(draws, values[name], atol=0)))
    ]
    if surplus:
        raise ValueError(
            f"The posterior has {', '.join(map(str, surplus))}, which this model lacks or holds "
            "fixed. Pass the fit that was sampled. To do without such a number, remove it from the "
            f"draws, as in del idata['posterior'][{surplus[0]!r}]."
        )


def with_sampled_terms(model: Model, idata: xr.DataTree) -> Model:
    """With any terms that were under a horseshoe."""
    labels = posterior_of(idata).coords.get(TERM_DIMENSION)
    return model if labels is None else with_labelled_terms(model, labels.values.tolist())


def require_same_subjects(idata: xr.DataTree, data: Data) -> None:
    posterior = posterior_of(idata)
    if "joint_mean" in posterior:
        raise ValueError("These draws are of a FREM. Pass them to its with_posterior.")
    if "subject" in posterior.coords and {*map(str, posterior.subject.values)} != {
        *map(str, data.subjects)
    }:
        raise ValueError(
            "These draws are of other subjects. Pass them to the fit that was sampled."
        )


def sampled_values(idata: xr.DataTree, population: Population) -> dict[str, Any]:
    """By flat name: all chains' draws of a free number, and the value of a fixed one."""
    posterior = posterior_of(idata)
    free = [name for name, own in zip(population.names, population.free) if own]
    if absent := [name for name in free if variable_name(name) not in posterior]:
        raise ValueError(f"The posterior has no {absent[0]}. Sample from nl.to_pymc of this model.")
    refuse_surplus(posterior, population.model)
    draws = {name: posterior[variable_name(name)].values.ravel() for name in free}
    return {**population.model.values, **draws}


def central_theta(values: dict[str, Any], population: Population) -> np.ndarray:
    """The medians; but the means of correlations and shares, since only those surely hold together."""
    joint = [k for block in population.covariance.blocks for k in block.places]
    joint += [*population.shares.places] if population.shares else []
    centres = {
        name: (np.mean if k in joint else np.median)(values[name])
        for k, name in enumerate(population.names)
    }
    return population.nearest(centres)


def chain_doubts(idata: xr.DataTree, names: list[str]) -> str:
    """Why the draws of these variables are not to be trusted; empty if they are."""
    import arviz as az  # It takes longer to import than a small fit takes.

    draws, doubts = posterior_of(idata)[names], []
    with np.errstate(all="ignore"):
        ess = az.ess(draws).min().to_pandas().fillna(0)
        r_hat = az.rhat(draws).max().to_pandas() if draws.sizes["chain"] > 1 else ess * 0
    if ess.min() < _LEAST_ESS:
        doubts.append(f"{ess.idxmin()} has an effective sample size of {ess.min():.0f}")
    if r_hat.max() > _MOST_R_HAT:
        doubts.append(f"{r_hat.idxmax()} has an R-hat of {r_hat.max():.2f}")
    return ", and ".join(doubts)
