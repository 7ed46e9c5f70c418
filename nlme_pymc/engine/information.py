"""What each subject's data say about its vector ``x``."""

import numpy as np

from nlme_pymc.engine.compiled import CompiledModel
from nlme_pymc.engine.kernels import information
from nlme_pymc.model.errors import Error


def data_information(compiled: CompiledModel, x: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """H, as a sum of outer products, two for each observation.

    For a normal error they give Fisher's information, in the mean and in the spread. Any other
    observation has its score (Berndt and others 1974), which gives the same on average.
    """
    table = compiled.tabulate(x, segments, scores=True)
    vectors, structural = (
        np.zeros((len(table.scores), 2, 1 + compiled.size)),
        1 + compiled.n_structural,
    )
    vectors[:, 0] = table.scores
    for endpoint in compiled.normal_endpoints:
        error, duals = endpoint.observation, endpoint.inputs(table.channels)
        assert isinstance(error, Error)
        inputs, own = [dual[:, 0] for dual in duals], np.zeros((len(duals[0]), *vectors.shape[1:]))
        with np.errstate(all="ignore"):
            spread, by_input, by_sigma = error.log_spread_slopes(inputs, endpoint.sigmas(x[0]))
            own[:, 0, :structural] = duals[0] * (error.normal_scale(inputs[0])[1] / spread)[:, None]
            own[:, 1, :structural] = np.sqrt(2) * np.einsum("jk,kjw->jw", by_input, duals)
            own[:, 1, 1 + endpoint.entries] = np.sqrt(2) * by_sigma
        vectors[endpoint.rows] = own
    sums = np.zeros((len(x), compiled.size, compiled.size))
    flat = vectors.reshape(-1, 1 + compiled.size)
    compiled.threads.run(information.outer_products, len(x), 2 * compiled.starts, flat, sums)
    return sums
