"""Every benchmark, or the named ones: python -m tests.benchmarks [name ...]"""

import subprocess
import sys

ALL = "peers hard engine models startup calls scaling outcomes searches frem bayes sampling diagnostics"

for name in sys.argv[1:] or ALL.split():
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)
