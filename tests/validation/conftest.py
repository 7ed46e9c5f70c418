import os

import pytest

from tests.reference import VARIABLE


@pytest.fixture(autouse=True, scope="package")
def _reference_data():
    if VARIABLE not in os.environ:
        pytest.skip(f"{VARIABLE} does not name the folder of reference data")
