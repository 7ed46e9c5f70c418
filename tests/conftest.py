import matplotlib
import pytest
from hypothesis import settings

import nlme_pymc as nl
from tests import studies

matplotlib.use("agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def warfarin_fit():
    return studies.fit(studies.warfarin_model(), nl.datasets.warfarin().select("cp"))


@pytest.fixture(scope="session")
def phenobarbital_fit():
    return studies.fit(studies.bolus_model(), nl.datasets.phenobarbital())
