"""One self-contained HTML file for a fit, a search or a FREM."""

import base64
import io
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib.pyplot as plt
import pandas as pd

from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.search.result import Search
from nlme_pymc.data.display import html_table
from nlme_pymc.data.files import PathLike, replacing
from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.model.errors import Error
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.model import Model
from nlme_pymc.reporting import plot
from nlme_pymc.results.fit import Fit
from nlme_pymc.simulation.correction import can_correct
from nlme_pymc.simulation.effects import covariates_of, usual_regimen

_DPI, _SCREEN_DPI = 120, 90
_PACKAGES = ("nlme-pymc", "pymc", "pytensor", "numba", "numpy", "arviz")


class Block(NamedTuple):
    kind: str
    content: str
    width: int = 0


type Sections = dict[str, list[Block]]


def _text(content: str) -> Block:
    return Block("text", content)


def _table(table: pd.DataFrame) -> Block:
    return Block("table", html_table(table))


def _figure(draw: Callable[..., Any], *arguments: Any, **options: Any) -> Block:
    """The plot, or the reason why this result has none."""
    try:
        with plt.ioff():
            figure = draw(*arguments, **options)
    except ValueError as error:
        return _text(f"No plot: {error}")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=_DPI)
    plt.close(figure)
    return Block(
        "figure",
        base64.b64encode(image.getvalue()).decode(),
        int(figure.get_figwidth() * _SCREEN_DPI),
    )


def _vpc(source: Any, model: Model, data: Data, seed: int) -> Block:
    repeated = bool(getattr(usual_regimen(data)[0], "steady_state", False))
    correctable = any(can_correct(o, data.observations.dv) for o in model.observations.values())
    options = {
        "against": "TAD" if repeated else "TIME",
        "prediction_corrected": repeated and correctable,
    }
    return _figure(plot.vpc, source, random_seed=seed, **options)


def _effects(source: Any, seed: int) -> list[Block]:
    caption = _text("One covariate at a time, against a subject at the reference values.")
    return [caption, _figure(plot.covariate_effects, source, random_seed=seed)]


def _fit_sections(fit: Fit, base: Fit) -> Sections:
    """A search's best fit takes only a few steps from its relative, so the path is the base's."""
    observations, seed = fit.model.observations, fit.random_seed
    sections = {"Estimates": [*map(_text, fit.headlines), _table(fit.summary())]}
    if covariates_of(fit.model):
        sections["Covariate effects"] = _effects(fit, seed)
    sections["Predictive check"] = [_vpc(fit, fit.model, fit.data, seed)]
    if not all(isinstance(model, TimeToEvent) for model in observations.values()):
        sections["Goodness of fit"] = [_figure(plot.goodness_of_fit, fit)]
    if continuous := [name for name, model in observations.items() if isinstance(model, Error)]:
        sections["Individual fits"] = [
            _figure(plot.individual_fits, fit, endpoint=name) for name in continuous
        ]
    sections["Random effects"] = [
        _figure(plot.random_effects, fit),
        _figure(plot.against_covariates, fit),
    ]
    if base.solution.estimated:
        title = "Convergence" if base is fit else "Convergence of the base model"
        sections[title] = [_figure(plot.convergence, base)]
    return sections | {"Model": [Block("code", str(fit.model))]}


def _search_sections(search: Search) -> Sections:
    blocks = [
        *map(_text, search.headlines),
        _figure(plot.search_tree, search),
        _figure(plot.search_tests, search),
    ]
    steps = search.steps.drop(columns=["phase", "parent", "repeat", "close"])
    sections = {"Search": blocks} | _fit_sections(search.best, search.base)
    return sections | {"Every model tried": [_table(steps)]}


def _frem_sections(frem: Frem) -> Sections:
    seed = frem.estimate.seed
    sections = {
        "Joint distribution": [*map(_text, frem.headlines), _figure(plot.frem_correlation, frem)],
        "Covariate effects": _effects(frem, seed),
        "Each covariate alone": [_text("With 90% intervals."), _table(frem.alone())],
        "All covariates together": [
            _table(frem.full.summary()),
            _text("Unexplained covariance:"),
            _table(frem.full.omega),
        ],
        "Variability": [_figure(plot.frem_variability, frem), _table(frem.best_subsets())],
    }
    if len(missing := frem.missing()):
        sections["Missing covariates"] = [_table(missing)]
    else:
        sections["Predictive check"] = [_vpc(frem, frem.start, frem.data, seed)]
    return sections | {"Model": [Block("code", str(frem.full.model))]}


def report(result: Fit | Search | Frem, path: PathLike) -> Path:
    """Write tables, plots, the model and its provenance to one HTML file that loads nothing else."""
    if isinstance(result, Frem):
        title, sections, data, seed = (
            "FREM",
            _frem_sections(result),
            result.data,
            str(result.estimate.seed),
        )
        model, problem = result.start, result.estimate.problem
    elif isinstance(result, Fit | Search):
        fit = result.best if isinstance(result, Search) else result
        model, problem, data, seed = fit.start, fit.solution.problem, fit.data, str(fit.random_seed)
        if isinstance(result, Search):
            title, sections = f"{result.settings.method} search", _search_sections(result)
            seed += f" for the base fit, {result.settings.seed} for the search"
        else:
            title, sections = "Fit", _fit_sections(fit, fit)
    else:
        raise TypeError(f"report takes a fit, a search or a FREM, not {type(result).__name__}.")
    sections["Data"] = [Block("code", str(data.summary())), _figure(plot.data, data)]
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    sections["Provenance"] = [
        _text(f"Seed: {seed}."),
        _text(f"Data SHA-256: {data.digest}"),
        _text(f"Report made with {versions}."),
    ]
    template = jinja2.Template(
        Path(__file__).with_name("page.html").read_text("utf-8"), autoescape=True
    )
    warnings = [f"The estimation did not converge: {problem}."] if problem else []
    page = template.render(
        title=f"{title}: {name_of(model.structure)}", sections=sections, warnings=warnings
    )
    with replacing(path) as temporary:
        temporary.write_text(page, "utf-8")
    return Path(path)
