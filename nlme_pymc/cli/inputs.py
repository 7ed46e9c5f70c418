"""Data, models and covariate terms from the command's arguments."""

import runpy
import sys
from argparse import Namespace
from itertools import permutations
from pathlib import Path
from typing import Any

import nlme_pymc as nl
from nlme_pymc.cli.options import READING

_FLAT = ("omega_", "iov_", "corr_", "sigma_", "beta_")


def _pairs(texts: list[str]) -> list[tuple[str, str]]:
    if bad := [text for text in texts if "=" not in text]:
        raise ValueError(f"Write {bad[0]!r} as NAME=VALUE.")
    return [text.partition("=")[::2] for text in texts]


def read(options: Namespace) -> "nl.Data":
    given = {k: v for k in READING if (v := getattr(options, k)) is not None}
    given |= {role.lower(): name or False for role, name in _pairs(options.column)}
    given |= {"endpoints": dict(_pairs(options.endpoints))} if options.endpoints else {}
    given |= {"gaps": dict(_pairs(options.gaps))} if options.gaps else {}
    path = Path(options.data)
    if options.data in nl.datasets.FILES and not path.is_file():
        path, named = nl.datasets.FILES[options.data]
        given = named | given
    data = nl.read_data(path, covariates=options.join, **given)
    return data if options.endpoint is None else data.select(options.endpoint)


def definitions(file: str) -> dict[str, Any]:
    """Run the user's own Python file."""
    sys.path.insert(0, str(Path(file).resolve().parent))
    try:
        return runpy.run_path(file)
    except Exception as error:
        raise ValueError(f"{file} failed: {type(error).__name__}: {error}") from None


def _library() -> dict[str, Any]:
    """The command observes cp, so a name that two libraries have is that of the PK part."""
    from nlme_pymc.io.recipes import LIBRARY

    known: dict[str, Any] = {}
    for name, part in LIBRARY.items():
        known.setdefault(name.partition(".")[2], part)
    return known


def _named(text: str) -> Any:
    file, _, name = text.rpartition(":") if not text.endswith(".py") else (text, "", "model")
    known = definitions(file) if file else _library()
    names = [name] if file else [part.strip() for part in name.split("+")]
    if absent := [name for name in names if name not in known]:
        options = ", ".join(k for k in known if not k.startswith("_"))
        raise ValueError(f"{file or 'The library'} has no {absent[0]!r}. It has {options}.")
    return known[names[0]] if len(names) == 1 else nl.compose(*(known[name] for name in names))


def _from_structure(structure: Any, starts: dict[str, float], options: Namespace) -> "nl.Model":
    from nlme_pymc.model.tracing import required

    errors = {
        "additive": nl.error(add=nl.auto),
        "proportional": nl.error(prop=nl.auto),
        "log": nl.log_error(),
    }
    names = dict.fromkeys([*required(structure), *starts])
    parameters = {name: nl.lognormal(starts.get(name, nl.auto)) for name in names}
    if "unit_scale" in starts:
        raise ValueError("A unit is not estimated. Give it with --unit-scale, not with --start.")
    if options.unit_scale:
        parameters["unit_scale"] = nl.fixed(options.unit_scale)
    return nl.Model(structure, parameters, {"cp": errors.get(options.error or "", nl.error())})


def model(options: Namespace, data: "nl.Data") -> "nl.Model":
    named, starts = _named(options.model), {k: float(v) for k, v in _pairs(options.start)}
    if not isinstance(named, nl.Model):
        own = {k.removesuffix("_pop"): v for k, v in starts.items() if not k.startswith(_FLAT)}
        named = _from_structure(named, own, options)
    elif options.error:
        raise ValueError(f"{options.model} has its own residual error. Leave out --error.")
    elif options.unit_scale:
        raise ValueError(
            f"{options.model} has its own parameters. Leave out --unit-scale, and add "
            f"'unit_scale': nl.fixed({options.unit_scale:g}) to them."
        )
    for pair in permutations(named.parameters, 2):
        named = named.with_correlation(*pair) if f"corr_{'_'.join(pair)}" in starts else named
    for parameter, covariate in _pairs(options.effect):
        named = named.with_effects(**{parameter: _term(covariate, data)})
    return named.with_values(
        **{f"{k}_pop" if k in named.parameters else k: v for k, v in starts.items()}
    )


def _term(text: str, data: "nl.Data") -> Any:
    """Text and a few whole numbers are categories; positive numbers get a power, the rest a line."""
    column, _, form = (
        (text, "", "") if text in data.covariates or ":" not in text else text.rpartition(":")
    )
    values = data.column(column).dropna()
    if not form:
        few = values.dtype != float or (values.nunique() <= 5 and (values % 1 == 0).all())
        form = "categorical" if few else "power" if (values > 0).all() else "linear"
    if form not in ("power", "linear", "categorical"):
        raise ValueError(f"The form in {text!r} must be power, linear or categorical.")
    return getattr(nl, form)(column)


def candidates(options: Namespace, data: "nl.Data") -> list[Any]:
    columns = options.covariates or []
    for name in data.unsettled if not columns else ():
        print(f"Leaving out {name}: --gaps must say what its gaps mean.", file=sys.stderr)
    for name, row in data.summary().covariates.iterrows() if not columns else ():
        reasons = {
            f"it is {row.type}": row.type not in ("continuous", "categorical"),
            "it changes within subjects": row.changes,
            "it has missing values": row.missing and options.command == "search",
            "it has too many levels": row.type == "categorical"
            and data.column(name).nunique() > 10,
        }
        if reason := next((why for why, holds in reasons.items() if holds), None):
            print(f"Leaving out {name}: {reason}.", file=sys.stderr)
        else:
            columns.append(name)
    if not columns:
        raise ValueError("The data have no usable covariate. Name some with --covariates.")
    terms = [_term(column, data).resolve(data) for column in columns]
    if not options.quiet:
        print("Covariates:", ", ".join(f"{t.column} ({t.form})" for t in terms), file=sys.stderr)
    return terms
