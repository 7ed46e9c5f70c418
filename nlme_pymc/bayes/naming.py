"""What each variable and dimension of the PyMC model is called, so that no two are alike."""

from typing import NamedTuple

from nlme_pymc.model.individual import differing
from nlme_pymc.model.model import Model
from nlme_pymc.model.names import variable_name

# Other code finds these by name, so a user's name gives way to them.
_DIMENSIONS = {"chain", "draw", "sample", "subject"}
OF_HORSESHOE = {"relation", "standardized_effect", "horseshoe_term"} | {
    f"horseshoe_{part}" for part in ("global", "local", "slab", "z")
}
OF_FREM = {"covariate", "covariates", "covariate_mean", "covariate_sd", "measured_covariates"} | {
    *("covariates_observed", "covariates_unobserved"),
    *("joint", "joint_", "joint_chol", "joint_mean", "joint_covariance"),
}


class Names(NamedTuple):
    """``phi`` is the variable of the random effects, and ``effect`` its second dimension.
    ``classes`` is that of a mixture's classes."""

    parameters: dict[str, str]
    endpoints: dict[str, str]
    phi: str
    effect: str
    classes: str


def choose_names(model: Model, reserved: set[str]) -> Names:
    taken = _DIMENSIONS | reserved | set(map(variable_name, model.values))

    def claim(wanted: str, *suffixes: str) -> str:
        clashing = {name.removesuffix(suffix) for name in taken for suffix in suffixes}
        name = variable_name(wanted, taken | clashing)
        taken.update([name, *(name + suffix for suffix in suffixes)])
        return name

    parameters = {name: claim(name) for name in differing(model)}
    endpoints = {name: claim(name, "_row", "_observed") for name in model.observations}
    return Names(
        parameters,
        endpoints,
        claim("phi"),
        claim("effect"),
        claim(f"{model.latent.column}_index") if model.latent else "",
    )
