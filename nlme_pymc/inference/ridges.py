"""Ridges that normal sites cannot show.

A number with no random effect may act as a variance does: a Weibull shape beside a frailty, or a
residual error with one sample a subject. The surrogate then sees a steep hill where the likelihood is
nearly flat. The products of the subjects' scores, whose mean is the true information, show that.
"""

import numpy as np
import scipy

from nlme_pymc.inference.derivatives import Derivatives
from nlme_pymc.inference.gaussian import Expansion
from nlme_pymc.inference.surrogate import LEAST_DAMPING, POOR


def flattened(
    derivatives: Derivatives, expansion: Expansion, information: np.ndarray, units: np.ndarray
) -> np.ndarray | None:
    """``information``, lowered along the profiles of such numbers where the scores refute it. None if
    they do not."""
    population = derivatives.population
    scores = derivatives.subject_scores(expansion) * units
    shared = np.isin(derivatives.places, population.shared_places(derivatives.theta))
    # By chance, a sample's products shrink in some direction as far as Marchenko and Pastur's edge.
    edge = max(1 - np.sqrt(len(units) / len(scores)), 0.0) ** 2
    if not (edge and shared.any() and len(population.random)):
        return None
    scale = np.outer(units, units)
    sizes, axes = np.linalg.eigh(information * scale)
    stated = axes * (abs(sizes) + LEAST_DAMPING + 1e-12 * sizes[-1]) @ axes.T
    fisher = derivatives.data_information(expansion) * scale
    shown = stated - fisher + scores.T @ scores / edge
    profiles = np.linalg.qr(np.linalg.inv(shown)[:, shared])[0]
    shares, axes = scipy.linalg.eigh(*(profiles.T @ each @ profiles for each in (shown, stated)))
    if shares[0] > POOR:
        return None
    refuted = stated @ profiles @ axes[:, shares <= POOR]
    return np.asarray(information - refuted * (1 - shares[shares <= POOR]) @ refuted.T / scale)
