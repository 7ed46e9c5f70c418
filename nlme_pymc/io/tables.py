"""A result's main tables, and CSV files in which text stays text."""

from typing import Any

import pandas as pd

from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.search.result import Search
from nlme_pymc.data.files import PathLike, replacing
from nlme_pymc.results.fit import Fit
from nlme_pymc.results.resampling import Bootstrap

type Result = Fit | Search | Frem | Bootstrap

NAMES = (
    *("estimates", "likelihood", "individual_parameters", "steps", "tests"),
    *("each_covariate_alone", "variability", "covariance"),
)


def tables_of(result: Result) -> dict[str, pd.DataFrame]:
    if isinstance(result, Search):
        return tables_of(result.best) | {"steps": result.steps, "tests": result.tests}
    if isinstance(result, Bootstrap):
        resamples = {"resamples": result.estimates, "failures": result.failures.to_frame("cause")}
        return tables_of(result.fit) | {"bootstrap": result.summary()} | resamples
    if isinstance(result, Frem):
        return {
            "estimates": result.full.summary(),
            "each_covariate_alone": result.alone(),
            "variability": result.variability(),
            "covariance": result.covariance,
        }
    if not isinstance(result, Fit):
        raise TypeError(
            f"Pass a fit, a search, a FREM or a bootstrap, not {type(result).__name__}."
        )
    left_out = {"by_subject"} if result.start.priors else {"by_subject", "penalty"}
    likelihood = {k: v for k, v in vars(result.likelihood()).items() if k not in left_out}
    likelihood |= {"converged": result.verdict}
    return {
        "estimates": result.summary(),
        "likelihood": pd.DataFrame([likelihood]).set_index("method"),
        "individual_parameters": result.modes,
    }


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula. An apostrophe keeps it text."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def write_csv(table: pd.DataFrame, path: PathLike) -> None:
    flat = table.reset_index(allow_duplicates=True).map(_inert).rename(columns=_inert)
    with replacing(path) as temporary:
        # Without the byte-order mark, Excel garbles accents.
        flat.to_csv(temporary, index=False, encoding="utf-8-sig")
