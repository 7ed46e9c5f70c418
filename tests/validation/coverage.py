"""How often 95% intervals hold the truth: python -m tests.validation.coverage"""

import pandas as pd

import nlme_pymc as nl
from tests import studies

DESIGNS = {
    "rich": {"n": 50, "times": (0.5, 1, 2, 4, 8, 12, 16, 24)},
    "sparse": {"n": 100, "times": (2, 12)},
}
TRUTH = pd.Series({"V_pop": 10, "CL_pop": 1, "beta_CL_WT": 0.75})


def main(count=200):
    model = studies.bolus_model(5, 2).with_effects(CL=studies.WT)
    for name, design in DESIGNS.items():
        covered, converged = {"linearization": [], "importance": []}, 0
        for seed in range(count):
            fit = studies.fit(
                model, nl.Data(studies.bolus_frame(seed, effect=0.75, **design)), seed
            )
            converged += fit.converged
            for method, results in covered.items():
                ends = fit.uncertainty(method).intervals().loc[TRUTH.index]
                results.append((ends.lower < TRUTH) & (ends.upper > TRUTH))
        for method, results in covered.items():
            rates = 100 * pd.DataFrame(results).mean()
            print(f"{name}, {method}: {rates.round(1).to_dict()}, mean {rates.mean():.1f}")
        print(f"{name}: {converged} of {count} converged")


if __name__ == "__main__":
    main()
