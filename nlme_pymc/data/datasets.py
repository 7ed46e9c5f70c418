"""Three public studies. Their sources are in ``bundle/CREDITS.md``."""

from pathlib import Path

from nlme_pymc.data.reading import read_data
from nlme_pymc.data.records import Data

_BUNDLE = Path(__file__).parent / "bundle"


def warfarin() -> Data:
    """One oral dose (mg) in 32 adults: concentration ``cp`` (mg/L), prothrombin activity ``pca`` (%).

    Time is in hours. Covariates: WT (kg), SEX (1 is male), AGE. From O'Reilly, Aggeler and Leong
    (1963) and O'Reilly and Aggeler (1968).
    """
    return read_data(_BUNDLE / "warfarin.csv", endpoints={1: "cp", 2: "pca"})


def phenobarbital() -> Data:
    """Repeated boluses (mg) in 59 newborns, sparsely sampled (mg/L; hours).

    Covariates: WT (kg) and the Apgar score APGR. From Grasela and Donn (1985).
    """
    return read_data(_BUNDLE / "phenobarbital.csv")


def theophylline() -> Data:
    """One oral dose (mg/kg) in 12 adults (mg/L; hours), with samples at time 0.

    Covariate: WT (kg). From Upton, through Boeckmann, Sheiner and Beal (1994).
    """
    return read_data(_BUNDLE / "theophylline.csv")
