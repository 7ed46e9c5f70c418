"""Save and load a result. ``docs/saving.md`` describes the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from nlme_pymc.covariates.frem.result import Frem
from nlme_pymc.covariates.search.result import Search
from nlme_pymc.data.files import PathLike, replacing
from nlme_pymc.dynamics.composition import name_of
from nlme_pymc.io.document import Document, pack, read_table, unpack, write_table
from nlme_pymc.io.fingerprints import check_fingerprint, write_fingerprint
from nlme_pymc.io.fits import read_fit, write_fit
from nlme_pymc.io.format_1.migration import migrate
from nlme_pymc.io.frems import read_frem, write_frem
from nlme_pymc.io.recipes import Function, RecipeReader, RecipeWriter, matched
from nlme_pymc.io.searches import read_search, write_search
from nlme_pymc.io.studies import read_data, write_data
from nlme_pymc.io.tables import Result, tables_of
from nlme_pymc.model.names import variable_name
from nlme_pymc.results.fit import Fit, as_dataset
from nlme_pymc.results.resampling import Bootstrap

FORMAT_VERSION = 2
_GROUP = "nlme_pymc"


def _main(result: Result) -> Fit | Frem:
    if isinstance(result, Bootstrap):
        return result.fit
    return result.best if isinstance(result, Search) else result


def _write(result: Result) -> Document:
    tables = {name: write_table(table) for name, table in tables_of(result).items()}
    recipes = RecipeWriter(_main(result).data)
    if isinstance(result, Search):
        kind, written = "search", write_search(result, recipes)
    elif isinstance(result, Frem):
        kind, written = "frem", write_frem(result, recipes)
    elif isinstance(result, Bootstrap):
        kind, written = "bootstrap", write_fit(result.fit, recipes)
    else:
        kind, written = "fit", write_fit(result, recipes)
    return {
        "kind": kind,
        "result": written,
        "data": write_data(recipes.data),
        "tables": tables,
        "functions": [*map(name_of, recipes.functions)],
        "fingerprint": write_fingerprint(_main(result)),
    }


def _read(document: Document, recipes: RecipeReader) -> Result:
    if document["kind"] == "search":
        return read_search(document["result"], document["tables"], recipes)
    if document["kind"] == "frem":
        return read_frem(document["result"], recipes)
    if document["kind"] == "fit":
        return read_fit(document["result"], recipes)
    if document["kind"] == "bootstrap":
        estimates, failures = (read_table(document["tables"][k]) for k in ("resamples", "failures"))
        fit = read_fit(document["result"], recipes)
        return Bootstrap(fit, estimates, failures.cause.astype(object).rename(None))
    raise ValueError(f"{document['kind']!r} is no kind of result")


def _for_arviz(result: Result) -> dict[str, xr.Dataset]:
    main = _main(result)
    if isinstance(main, Frem):
        model, estimate = main.full.model, main.estimate
        draws = main.full.values(model, estimate.draws, estimate.value_draws)
        table = pd.DataFrame(draws).rename(columns=variable_name).rename_axis("draw")
        groups = {"posterior": as_dataset(table).expand_dims(chain=[0])}
    else:
        if main.draws is None and "_conditional" not in vars(main):
            # Nobody has asked for the draws yet, and a large study's would take longer than its fit.
            main = replace(main, draws=int(np.clip(10_000 // main.data.n_subjects, 10, 250)))
        groups = main.main_groups
    for name, group in groups.items():
        mixed = {k: v.astype(str) for k, v in group.variables.items() if v.dtype.kind not in "biuf"}
        groups[name] = group.assign(mixed)
    return groups


def save(result: Result, path: PathLike) -> Path:
    """Write a fit, search, FREM or bootstrap, with its data, to one netCDF file that ArviZ opens.

    An earlier file is replaced only once the new one is whole.
    """
    document = _write(result)
    text, arrays = pack(document)
    arrays["document"] = np.frombuffer(text.encode(), np.uint8)
    own = xr.Dataset(
        {k: ([f"size_{n}_{j}" for j, n in enumerate(x.shape)], x) for k, x in arrays.items()}
    )
    about = {"format_version": FORMAT_VERSION, "nlme_pymc_version": version("nlme-pymc")}
    root = xr.Dataset(attrs=about | {"result": document["kind"].capitalize()})
    tree = xr.DataTree.from_dict({"/": root, _GROUP: own} | _for_arviz(result))
    checked = {name: {"zlib": True, "complevel": 1} for name, x in arrays.items() if x.size}
    # HDF5 cannot recover from a write that fails, so it writes to memory.
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(tree.to_netcdf(engine="h5netcdf", encoding={f"/{_GROUP}": checked}))
    return Path(path)


@contextmanager
def _refusing(problem: str, remedy: str) -> Iterator[None]:
    """Whatever a document lacks or has wrong shows as one of these errors, somewhere in reading it."""
    try:
        yield
    except (
        LookupError,
        TypeError,
        AttributeError,
        ValueError,
        OverflowError,
        RecursionError,
    ) as error:
        detail = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise ValueError(f"{problem} ({detail}). {remedy}") from error


def _damage(path: PathLike) -> tuple[str, str]:
    return f"{Path(path).name} is damaged, or was not written by nl.save", "Copy or save it again."


def _open(path: PathLike) -> tuple[Document, bool]:
    """The document in today's format, and whether this very release wrote it."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"There is no file {file}.")
    try:
        with xr.open_datatree(file, engine="h5netcdf", phony_dims="sort") as tree:
            about = tree.attrs
            own = tree[_GROUP].to_dataset().load() if _GROUP in tree.children else None
    except (OSError, RuntimeError, KeyError) as error:
        raise ValueError(
            f"{file.name} is cut short, damaged or not a netCDF file ({error}). Copy it again."
        ) from None
    written, release = about.get("format_version", 0), about.get("nlme_pymc_version")
    is_ours = isinstance(release, str) and isinstance(written, np.integer) and written >= 1
    if is_ours and written > FORMAT_VERSION:
        raise ValueError(
            f"{file.name} has format {written}, from nlme_pymc {release}. Upgrade to it."
        )
    if own is None or not is_ours:
        raise ValueError(f"{file.name} was not written by nl.save. Try arviz.from_netcdf.")
    arrays = {str(name): variable.values for name, variable in own.variables.items()}
    with _refusing(*_damage(path)):
        if written == 1:
            return migrate(arrays), False
        return unpack(arrays["document"].tobytes(), arrays), release == version("nlme-pymc")


def load(path: PathLike, *functions: Function) -> Result:
    """Read what `save` wrote. No code comes from the file.

    Pass any ``functions`` of your own that the model uses. They are matched by name, and must give
    the numbers that they gave when the file was saved.
    """
    document, is_current = _open(path)
    problem, remedy = _damage(path)
    with _refusing(problem, remedy):
        data, names = read_data(document["data"]), [*map(str, document["functions"])]
    recipes = RecipeReader(data, matched(names, functions))
    if names:
        problem = f"{' or '.join(names)} has changed since this result was saved, or the file has"
        remedy = "Pass the function as it was, or read the tables alone with nl.load_tables(path)."
    with _refusing(problem, remedy):
        result = _read(document, recipes)
        if names or not is_current:
            check_fingerprint(document, _main(result), recipes.bases)
        if isinstance(result, Fit) and document["result"].get("has_posterior"):
            with xr.open_datatree(
                Path(path).expanduser(), engine="h5netcdf", phony_dims="sort"
            ) as tree:
                groups = {k: v.to_dataset().load() for k, v in tree.children.items() if k != _GROUP}
            result = replace(result, posterior=xr.DataTree.from_dict(groups))
    return result


def load_tables(path: PathLike) -> dict[str, pd.DataFrame]:
    """A saved result's estimates and other main tables, with no need for its functions."""
    document, _ = _open(path)
    with _refusing(*_damage(path)):
        return {name: read_table(table) for name, table in document["tables"].items()}
