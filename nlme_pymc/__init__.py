"""Nonlinear mixed-effects models and their covariates, on PyMC."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from nlme_pymc.covariates.criteria import LRT, BICc
from nlme_pymc.covariates.result import Search
from nlme_pymc.covariates.searches import cossac, samba, scm
from nlme_pymc.data import datasets
from nlme_pymc.data.designs import Dose, design
from nlme_pymc.data.reading import read_data
from nlme_pymc.data.records import Data
from nlme_pymc.diagnostics.exposure import covariate_effects, exposure
from nlme_pymc.diagnostics.resampling import bootstrap, influence
from nlme_pymc.diagnostics.simulation import simulate
from nlme_pymc.diagnostics.vpc import vpc
from nlme_pymc.dynamics import pd, pk, survival
from nlme_pymc.dynamics.composition import compose
from nlme_pymc.dynamics.equations import solve
from nlme_pymc.estimation.comparison import compare
from nlme_pymc.estimation.fitting import ConvergenceWarning, evaluate, fit, sample_conditional
from nlme_pymc.estimation.prediction import predict
from nlme_pymc.estimation.result import Fit
from nlme_pymc.joint.estimation import ffem, frem
from nlme_pymc.joint.result import Frem
from nlme_pymc.model.discrete import binary, counts, ordinal
from nlme_pymc.model.events import time_to_event
from nlme_pymc.model.model import Model
from nlme_pymc.model.observations import error, log_error
from nlme_pymc.model.parameters import auto, fixed, logitnormal, lognormal, normal, probitnormal
from nlme_pymc.model.terms import (
    categorical,
    hockey_stick,
    linear,
    power,
    proportional,
    transformed,
)

__version__ = version("nlme-pymc")

# These bring in Matplotlib or PyTensor's Numba backend, which a plain fit should not wait for.
_DEFERRED = {
    "compute_subject_log_likelihood": "bayes.loo",
    "outputs": "bayes.own_models",
    "plot": "reporting.plot",
    "report": "reporting.page",
    "selection": "bayes.horseshoe",
    "to_pymc": "bayes.assembly",
}

__all__ = [
    "LRT",
    "BICc",
    "ConvergenceWarning",
    "Data",
    "Dose",
    "Fit",
    "Frem",
    "Model",
    "Search",
    "auto",
    "binary",
    "bootstrap",
    "categorical",
    "compare",
    "compose",
    "compute_subject_log_likelihood",
    "cossac",
    "counts",
    "covariate_effects",
    "datasets",
    "design",
    "error",
    "evaluate",
    "exposure",
    "ffem",
    "fit",
    "fixed",
    "frem",
    "hockey_stick",
    "influence",
    "linear",
    "log_error",
    "logitnormal",
    "lognormal",
    "normal",
    "ordinal",
    "outputs",
    "pd",
    "pk",
    "plot",
    "power",
    "predict",
    "probitnormal",
    "proportional",
    "read_data",
    "report",
    "samba",
    "sample_conditional",
    "scm",
    "selection",
    "simulate",
    "solve",
    "survival",
    "time_to_event",
    "to_pymc",
    "transformed",
    "vpc",
]


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'nlme_pymc' has no attribute {name!r}")
    module = import_module(f"nlme_pymc.{_DEFERRED[name]}")
    return getattr(module, name, module)
