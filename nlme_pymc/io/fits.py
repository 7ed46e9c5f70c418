"""A fit in a document. Only this module knows the fields of a `Solution`."""

import numpy as np
import pandas as pd

from nlme_pymc.inference.importance.proposal import Proposal
from nlme_pymc.inference.solution import LocalOptimum, Solution
from nlme_pymc.io.coordinates import read_optimum, read_values, write_optimum, write_values
from nlme_pymc.io.document import Document, positions, shaped
from nlme_pymc.io.recipes import RecipeReader, RecipeWriter
from nlme_pymc.model.mixture import for_estimation
from nlme_pymc.model.population import Population
from nlme_pymc.results.fit import Fit


def write_fit(fit: Fit, recipes: RecipeWriter) -> Document:
    solution, proposal = fit.solution, fit.solution.proposal
    return {
        "model": recipes.model(fit.start),
        "draws": fit.draws,
        "chains": fit.chains,
        "cores": fit.cores,
        "random_seed": solution.seed,
        "precision": solution.precision,
        "estimated": solution.estimated,
        "has_posterior": fit.posterior is not None,
        "problem": solution.problem,
        "boundary": [*solution.boundary],
        "optima": [
            {
                "minus2ll": found.minus2ll,
                "note": found.note,
                "starts": found.starts,
                "values": write_values(found.theta, fit.population),
            }
            for found in solution.optima
        ],
        "failed_solves": solution.failed_solves,
        "optimum": write_optimum(solution, fit.population),
        "history": {"names": [*fit.history], "values": fit.history.to_numpy()},
        "finishing_rounds": solution.rounds,
        "log_likelihoods": solution.log_likelihoods,
        "class_probabilities": solution.class_probabilities,
        "mc_errors": solution.block_errors,
        "conditional": {"means": solution.centre, "covariances": solution.covariance},
        "proposal": {
            "shares": proposal.shares,
            "means": proposal.centres,
            "covariances": proposal.covariances,
            "roughness": proposal.roughness,
        },
    }


def _read_solution(fit: Document, population: Population, history: pd.DataFrame) -> Solution:
    subjects, size = population.n_subjects, len(population.random)
    optimum = read_optimum(fit["optimum"], population)
    return Solution(
        theta=optimum.theta,
        uncertainty=optimum.uncertainty,
        curvature=optimum.curvature,
        score_noise=optimum.score_noise,
        centre=shaped(fit["conditional"]["means"], subjects, size),
        covariance=shaped(fit["conditional"]["covariances"], subjects, size, size),
        proposal=_read_proposal(fit["proposal"], subjects, size),
        log_likelihoods=shaped(fit["log_likelihoods"], population.study.n_subjects),
        penalty=population.penalty(optimum.theta),
        class_probabilities=_read_classes(fit, population),
        block_errors=np.asarray(fit["mc_errors"], dtype=float),
        history=np.array([read_values(row, population) for row in history.to_dict("records")]),
        rounds=int(fit["finishing_rounds"]),
        estimated=bool(fit["estimated"]),
        problem=str(fit["problem"]),
        boundary=tuple(map(str, fit["boundary"])),
        optima=tuple(
            LocalOptimum(
                read_values(found["values"], population),
                float(found["minus2ll"]),
                int(found["starts"]),
                str(found["note"]),
            )
            for found in fit["optima"]
        ),
        failed_solves=int(fit["failed_solves"]),
        seed=int(fit["random_seed"]),
        precision=float(fit["precision"]),
    )


def _read_classes(fit: Document, population: Population) -> np.ndarray | None:
    if population.n_classes == 1:
        return None
    return shaped(fit["class_probabilities"], population.study.n_subjects, population.n_classes)


def _read_proposal(proposal: Document, subjects: int, size: int) -> Proposal:
    components = proposal["shares"].shape[-1]
    return Proposal(
        shares=shaped(proposal["shares"], subjects, components),
        centres=shaped(proposal["means"], subjects, components, size),
        covariances=shaped(proposal["covariances"], subjects, components, size, size),
        roughness=shaped(proposal["roughness"], subjects),
    )


def read_fit(fit: Document, recipes: RecipeReader) -> Fit:
    model, names = recipes.model(fit["model"]), fit["history"]["names"]
    population = for_estimation(model, recipes.data)
    history = pd.DataFrame(fit["history"]["values"], columns=names).rename_axis("iteration")
    history = history.iloc[:, positions(population.names, names)]
    result = Fit(
        start=model,
        data=recipes.data,
        solution=_read_solution(fit, population, history),
        draws=None if fit["draws"] is None else int(fit["draws"]),
        chains=int(fit["chains"]),
        cores=None if fit["cores"] is None else int(fit["cores"]),
    )
    # By way of theta, the history would come back with other last digits.
    vars(result).update(population=population, history=history)
    return result
