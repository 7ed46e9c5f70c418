"""Whole warm fits on one thread, beside the peers that are installed.

    python -m tests.benchmarks.peers [case ...]

The peers' scripts are in ``peers/`` beside the reference data. RSCRIPT may hold the command that
runs R with nlmixr2.
"""

import importlib.util
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from functools import partial

from threadpoolctl import threadpool_limits

import nlme_pymc as nl
from tests import reference
from tests.benchmarks.cases import CASES


def timed(function):
    """Seconds with BLAS on one thread, and the result."""
    with threadpool_limits(1):
        began = time.perf_counter()
        result = function()
        return time.perf_counter() - began, result


def whole_fit(model, data, seed, cores=1):
    """The estimates, their standard errors and -2LL."""
    fit = nl.fit(model, data, cores=cores, random_seed=seed, progressbar=False)
    _ = fit.standard_errors, fit.likelihood()
    return fit


def warm_fit(model, data, cores=1, repeats=3):
    """The median time over seeds after a first call, and the fits."""
    runs = [timed(partial(whole_fit, model, data, seed, cores)) for seed in range(1 + repeats)][1:]
    return statistics.median(seconds for seconds, _ in runs), [fit for _, fit in runs]


def run_peer(name, arguments):
    """The peer's own report, or None if it is not installed."""
    scripts = reference.path("../peers")
    if name == "pynlme" and importlib.util.find_spec("pynlme"):
        command = [sys.executable, scripts / "pynlme_fit.py"]
    elif name != "pynlme" and "RSCRIPT" in os.environ:
        command = [*shlex.split(os.environ["RSCRIPT"]), scripts / "nlmixr2_fit.R"]
    else:
        return None
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([*command, *arguments], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def main(names):
    for name in names or CASES:
        case = CASES[name]()
        seconds, fits = warm_fit(case.model, case.data)
        scores = ", ".join(f"{fit.likelihood().minus2ll:.2f}" for fit in fits)
        print(f"{name}: {seconds:.3f} s, -2LL {scores}, converged {all(f.converged for f in fits)}")
        for peer, arguments in case.peers.items():
            if (report := run_peer(peer, arguments)) is None:
                print(f"  {peer}: not installed")
                continue
            theirs, score = report["wall_s"], report["minus2ll"]
            print(
                f"  {peer}: {theirs:.2f} s, {theirs / seconds:.1f} times ours, its own -2LL {score}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
