"""Three public studies. Their sources are in ``bundle/CREDITS.md``."""

from pathlib import Path
from typing import Any

from nlme_pymc.data.reading import read_data
from nlme_pymc.data.records import Data

_BUNDLE = Path(__file__).parent / "bundle"
# Each study's file, and the options that it is read with.
FILES: dict[str, tuple[Path, dict[str, Any]]] = {
    "warfarin": (_BUNDLE / "warfarin.csv", {"endpoints": {1: "cp", 2: "pca"}}),
    "phenobarbital": (_BUNDLE / "phenobarbital.csv", {}),
    "theophylline": (_BUNDLE / "theophylline.csv", {}),
}


def _read(name: str) -> Data:
    path, options = FILES[name]
    return read_data(path, **options)


def warfarin() -> Data:
    """One oral dose (mg) in 32 adults: concentration ``cp`` (mg/L), prothrombin activity ``pca`` (%).

    Time is in hours. Covariates: WT (kg), SEX (1 is male), AGE. From O'Reilly, Aggeler and Leong
    (1963) and O'Reilly and Aggeler (1968).
    """
    return _read("warfarin")


def phenobarbital() -> Data:
    """Repeated boluses (mg) in 59 newborns, sparsely sampled (mg/L; hours).

    Covariates: WT (kg) and the Apgar score APGR. From Grasela and Donn (1985).
    """
    return _read("phenobarbital")


def theophylline() -> Data:
    """One oral dose (mg/kg) in 12 adults (mg/L; hours), with samples at time 0.

    Covariate: WT (kg). From Upton, through Boeckmann, Sheiner and Beal (1994).
    """
    return _read("theophylline")
