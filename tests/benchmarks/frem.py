"""FREM beside its base fit, on one thread: python -m tests.benchmarks.frem"""

from functools import partial

import numpy as np

import nlme_pymc as nl
from tests.benchmarks.peers import timed, warm_fit
from tests.validation import frem_studies


def main():
    frame, _ = frem_studies.simulate(0, ["AGE", "AAG", "SEX", "PERF01", "PERF12", "PC"], n=596)
    rng = np.random.default_rng(0)
    frame = frame.assign(**{f"X{k}": rng.normal(size=596)[frame.ID] for k in range(24)})
    gaps = frame.assign(AAG=frame.AAG.mask((rng.random(596) < 0.3)[frame.ID]))
    for title, table in {"complete": frame, "30% of one missing": gaps}.items():
        seconds, (fit, *_) = warm_fit(frem_studies.MODEL, nl.Data(table))
        print(f"{title}: base fit {seconds:.2f} s")
        for count in (6, 30):
            terms = [nl.linear(column) for column in fit.data.covariates.columns[:count]]
            runs = [
                timed(partial(nl.frem, fit, terms, random_seed=s, progressbar=False))
                for s in range(3)
            ]
            took, frem = sorted(runs, key=lambda run: run[0])[1]
            subset, _ = timed(lambda frem=frem, terms=terms: frem.given(terms[::2]).summary())
            print(
                f"  {count} covariates: {took / seconds:.2f} fits; a subset: {subset / seconds:.3f}"
            )


if __name__ == "__main__":
    main()
