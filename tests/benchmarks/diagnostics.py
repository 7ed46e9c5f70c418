"""Checks on warfarin, in units of its fit: python -m tests.benchmarks.diagnostics"""

import tempfile
from pathlib import Path

import nlme_pymc as nl
from tests.benchmarks.cases import warfarin
from tests.benchmarks.peers import timed, warm_fit


def main():
    case = warfarin()
    seconds, fits = warm_fit(case.model, case.data)
    print(f"fit: {seconds:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        calls = {
            "VPC of 1,000": lambda fit: nl.vpc(fit, random_seed=1),
            "bootstrap of 200": lambda fit: nl.bootstrap(fit, random_seed=1, progressbar=False),
            "report": lambda fit: nl.report(fit, Path(folder) / "report.html"),
        }
        for name, call in calls.items():
            taken = timed(lambda call=call: call(fits[0]))[0]
            print(f"{name}: {taken:.2f} s, {taken / seconds:.1f} fits")


if __name__ == "__main__":
    main()
