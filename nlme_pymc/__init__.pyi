from .bayes.assembly import to_pymc
from .bayes.horseshoe import selection
from .bayes.loo import compute_subject_log_likelihood
from .bayes.own_models import outputs
from .bayes.sampling import sample
from .covariates.frem.estimation import ffem, frem
from .covariates.frem.result import Frem
from .covariates.search.criteria import LRT, BICc
from .covariates.search.result import Search
from .covariates.search.searches import cossac, samba, scm
from .data import datasets
from .data.designs import Dose, design
from .data.reading import read_data
from .data.records import Data
from .dynamics import pd, pk, survival
from .dynamics.composition import compose
from .dynamics.equations import solve
from .inference.checks import ConvergenceWarning
from .io.netcdf import load, load_tables, save
from .model.discrete import binary, counts, ordinal
from .model.errors import error, log_error
from .model.events import time_to_event
from .model.forms import (
    categorical,
    hockey_stick,
    latent,
    linear,
    power,
    proportional,
    transformed,
)
from .model.model import Model
from .model.parameters import auto, fixed, logitnormal, lognormal, normal, probitnormal
from .reporting import plot
from .reporting.page import report
from .results.comparison import compare
from .results.fit import Fit
from .results.fitting import evaluate, fit, sample_conditional
from .results.prediction import predict
from .results.resampling import bootstrap, influence
from .simulation.effects import covariate_effects
from .simulation.exposure import exposure
from .simulation.studies import simulate
from .simulation.vpc import vpc
from .splitting.assembly import from_pymc

__version__: str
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
    "from_pymc",
    "hockey_stick",
    "influence",
    "latent",
    "linear",
    "load",
    "load_tables",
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
    "sample",
    "sample_conditional",
    "save",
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
