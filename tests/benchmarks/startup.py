"""Whole processes with empty and with warm caches: python -m tests.benchmarks.startup"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "warfarin_cossac.py"
FIT = """
import nlme_pymc as nl
starts = {"Tlag": 0.8, "ka": 1, "V": 8, "CL": 0.13}
model = nl.Model(nl.pk.oral_1cpt, {name: nl.lognormal(x) for name, x in starts.items()},
                 {"cp": nl.error(add=0.3, prop=0.1, form="sum")})
print(nl.fit(model, nl.datasets.warfarin(), random_seed=1))
"""


def seconds(arguments, folder):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
    began = time.perf_counter()
    command = [sys.executable, *arguments]
    subprocess.run(command, env=environment, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    programs = {
        "import pymc": ["-c", "import pymc"],
        "warfarin fit": ["-c", FIT],
        "example": [EXAMPLE],
    }
    for name, arguments in programs.items():
        with tempfile.TemporaryDirectory() as folder:
            cold, *warm = (seconds(arguments, folder) for _ in range(3))
        print(f"{name}: {cold:.2f} s with empty caches, {min(warm):.2f} s after")


if __name__ == "__main__":
    main()
