import nlme_pymc as nl
from tests import reference
from tests.test_cli import run


def test_one_command_takes_tobramycin_to_its_report(tmp_path):
    file = reference.path("cossac/tobramycin.csv")
    done = run("search", file, "--model", "iv_1cpt", "--seed", "1", "--out", tmp_path)
    assert done.returncode == 0
    assert ("CL", "CLCR") in nl.load(tmp_path / "result.nc").relations
    assert "CLCR on CL" in (tmp_path / "report.html").read_text()
