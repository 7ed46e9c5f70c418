"""Other tools' data and results, which are not part of the project."""

import json
import os
from pathlib import Path

import pandas as pd

import nlme_pymc as nl

VARIABLE = "NLME_PYMC_REFERENCE_DATA"


def path(name):
    return Path(os.environ[VARIABLE]) / name


def data(name, **options):
    return nl.read_data(path(name), **options)


def frame(name):
    return pd.read_csv(path(name))


def result(name):
    return json.loads(path(f"reference/{name}.json").read_text())
