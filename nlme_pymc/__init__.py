"""Nonlinear mixed-effects models and their covariates, on PyMC."""

from importlib.metadata import version

from nlme_pymc.bayes.assembly import to_pymc
from nlme_pymc.covariates.criteria import LRT, BICc
from nlme_pymc.covariates.result import Search
from nlme_pymc.covariates.searches import cossac
from nlme_pymc.data import datasets
from nlme_pymc.data.reading import read_data
from nlme_pymc.data.records import Data
from nlme_pymc.dynamics import pd, pk
from nlme_pymc.dynamics.composition import compose
from nlme_pymc.dynamics.equations import solve
from nlme_pymc.estimation.fitting import ConvergenceWarning, evaluate, fit
from nlme_pymc.estimation.prediction import predict
from nlme_pymc.estimation.result import Fit
from nlme_pymc.model.model import Model
from nlme_pymc.model.observations import error
from nlme_pymc.model.parameters import fixed, logitnormal, lognormal, normal, probitnormal
from nlme_pymc.model.terms import categorical, linear, power

__version__ = version("nlme-pymc")

__all__ = [
    "LRT",
    "BICc",
    "ConvergenceWarning",
    "Data",
    "Fit",
    "Model",
    "Search",
    "categorical",
    "compose",
    "cossac",
    "datasets",
    "error",
    "evaluate",
    "fit",
    "fixed",
    "linear",
    "logitnormal",
    "lognormal",
    "normal",
    "pd",
    "pk",
    "power",
    "predict",
    "probitnormal",
    "read_data",
    "solve",
    "to_pymc",
]
