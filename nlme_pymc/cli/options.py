"""The command's arguments. Nothing heavy is imported here, so that --help answers at once."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

# The options that go to read_data under their own names.
READING = (
    *("missing", "where", "names", "lloq", "carry", "date_order", "limit_means", "washout"),
    *("separator", "decimal", "comment", "sheet", "encoding"),
)
# A list can come after one flag, or after each of several.
_LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
_STATUS = "Exit status: 0 done, 1 internal error, 2 bad input, 3 not converged, 130 interrupted."


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError("write True or False")
    return text.lower() == "true"


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError("write a number above 0")


def _data_options() -> ArgumentParser:
    parser = ArgumentParser(add_help=False)
    parser.add_argument("data", help="a data file, or warfarin, phenobarbital or theophylline")
    add = parser.add_argument_group("reading the data").add_argument
    add(
        "--column",
        **_LIST,
        default=[],
        metavar="ROLE=NAME",
        help="as in dv=CONC, or cmt= for none",
    )
    add("--missing", **_LIST, metavar="CODE", help="values that mean missing")
    add("--where", metavar="QUERY", help="the rows to keep, as in 'FLAG == 0'")
    add("--join", metavar="FILE", help="covariates, with one row for each subject")
    add("--names", **_LIST, help="the columns of a file with no header")
    add("--endpoints", **_LIST, metavar="CODE=NAME", help="as in 1=cp 2=pca")
    add("--endpoint", help="the one endpoint to keep")
    add("--lloq", type=float, help="the limit of quantification for rows flagged in BLQ")
    add("--carry", choices=["backward", "forward"], help="covariates between rows (backward)")
    add("--gaps", **_LIST, metavar="COLUMN=VALUE", help="as in FED=0 or RACE=previous")
    add("--washout", type=_truth, metavar="True|False", help="False if occasions share one clock")
    add("--limit-means", choices=["interval", "truncation"], help="as in Monolix, or in nlmixr2")
    add("--date-order", choices=["dmy", "mdy", "ymd", "ydm"])
    for name in ("separator", "decimal", "comment", "sheet", "encoding"):
        add(f"--{name}")
    return parser


def _model_options() -> ArgumentParser:
    parser = ArgumentParser(add_help=False)
    add = parser.add_argument_group("the model").add_argument
    add(
        "--model",
        required=True,
        help="a library model such as oral_1cpt; parts joined by +; or FILE.py:NAME, "
        "which names an nl.Model or a structural function",
    )
    add(
        "--start",
        **_LIST,
        default=[],
        metavar="NAME=VALUE",
        help="as in V=8, iov_CL=0.1 or corr_V_CL=0",
    )
    add(
        "--unit-scale",
        type=_positive,
        metavar="FACTOR",
        help="cp = FACTOR * amount / V, as in 1000 for mg, litres and ng/mL",
    )
    add("--error", choices=["combined", "additive", "proportional", "log"], help="(combined)")
    add("--effect", **_LIST, default=[], metavar="PARAMETER=COLUMN", help="as in CL=WT")
    add = parser.add_argument_group("the run").add_argument
    add("--out", type=Path, required=True, metavar="FOLDER")
    add("--overwrite", action="store_true", help="replace earlier output")
    add("--seed", type=int)
    add("--cores", type=int)
    add("--quiet", action="store_true", help="show no progress")
    return parser


def parser() -> ArgumentParser:
    main = ArgumentParser("nlme-pymc", description="Population PK/PD models.", epilog=_STATUS)
    main.add_argument("--version", action="version", version=version("nlme-pymc"))
    command = main.add_subparsers(dest="command", required=True).add_parser
    parents = [_data_options(), _model_options()]
    command("check", help="show how a data file is understood", parents=parents[:1])
    command("fit", help="estimate a model", parents=parents)
    search = command("search", help="search for covariates", parents=parents)
    frem = command("frem", help="estimate all covariate effects at once", parents=parents)
    for each in (search, frem):
        each.add_argument(
            "--covariates",
            **_LIST,
            metavar="COLUMN[:FORM]",
            help="FORM is power, linear or categorical (default: every usable column)",
        )
    search.add_argument("--method", choices=["cossac", "scm", "samba"], default="cossac")
    search.add_argument(
        "--lrt", nargs=2, type=float, metavar=("FORWARD", "BACKWARD"), help="levels (default: BICc)"
    )
    search.add_argument(
        "--likelihood", choices=["importance", "linearization"], default="importance"
    )
    report = command("report", help="write the report of a saved result")
    report.add_argument("result", type=Path)
    report.add_argument("--out", type=Path, required=True, metavar="FILE.html")
    report.add_argument("--functions", metavar="FILE.py", help="defines the model's own functions")
    report.add_argument("--overwrite", action="store_true", help="replace earlier output")
    return main
