"""A mixture as it is estimated: every subject once in each class."""

import numpy as np

from nlme_pymc.data.records import Data
from nlme_pymc.model.model import Model
from nlme_pymc.model.population import Population


class Mixture(Population):
    """``data`` has the ``study``'s subjects over again for each class, and `n_subjects` counts those
    rows. Each row is an ordinary subject, so only the sum over a subject's rows is new."""

    def __init__(self, model: Model, study: Data) -> None:
        assert model.latent is not None
        self.n_classes = model.latent.levels
        super().__init__(model.resolve(study), study.repeated(self.n_classes))
        self.study = study
        self._assign(np.tile(np.arange(self.n_classes), study.n_subjects))

    def _log_shares(self, theta: np.ndarray) -> np.ndarray:
        assert self.shares is not None
        return np.asarray(np.log(np.maximum(self.shares.of_levels(theta), 1e-300)))

    def without_classes(self) -> Population:
        """The same study, under the model without its latent terms."""
        effects = {
            name: [term for term in terms if term.form != "latent"]
            for name, terms in self.model.effects.items()
        }
        return Population(self.model.with_only_effects(effects), self.study)


def for_estimation(model: Model, data: Data) -> Population:
    return Mixture(model, data) if model.latent else Population(model, data)
