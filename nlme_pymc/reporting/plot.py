"""Every plot returns its Matplotlib figure, for further editing or ``savefig``."""

from nlme_pymc.reporting.check_plots import covariate_effects, influence, vpc
from nlme_pymc.reporting.fit_plots import (
    against_covariates,
    convergence,
    data,
    goodness_of_fit,
    individual_fits,
    random_effects,
)
from nlme_pymc.reporting.frem_plots import frem_correlation, frem_effects, frem_variability
from nlme_pymc.reporting.search_plots import search_tests, search_tree

__all__ = [
    "against_covariates",
    "convergence",
    "covariate_effects",
    "data",
    "frem_correlation",
    "frem_effects",
    "frem_variability",
    "goodness_of_fit",
    "individual_fits",
    "influence",
    "random_effects",
    "search_tests",
    "search_tree",
    "vpc",
]
