"""A folder in which a search keeps its settings and each finished score, to resume from."""

import io
import json
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from nlme_pymc.covariates.search.arrays import flatten, rebuild
from nlme_pymc.covariates.search.settings import Settings
from nlme_pymc.covariates.search.space import Space
from nlme_pymc.covariates.search.tasks import Score
from nlme_pymc.data.files import PathLike, replacing
from nlme_pymc.inference.solution import Solution
from nlme_pymc.model.log_coordinates import from_log
from nlme_pymc.model.population import Population
from nlme_pymc.results.fingerprint import same_equations
from nlme_pymc.results.fit import Fit

FORMAT = 2
_MARK = {"format": np.array(FORMAT)}
_NAME_LENGTH = 20
# Two fits of one optimum agree in -2LL within this many errors, and what each climb may have left.
_SURE, _SHORT_OF_THE_TOP = 5.0, 0.5


def _digest(space: Space) -> str:
    """Of what every term makes of the data, which its name does not settle."""
    terms = [term for own in space.root.effects.values() for term in own]
    total = sha256()
    for term in terms + [relation.term for relation in space.relations]:
        values = np.nan_to_num(term.basis(space.data), nan=np.inf).astype("<f4")
        total.update(term.form.encode() + values.tobytes())
    return total.hexdigest()


def _description(space: Space, settings: Settings) -> dict[str, Any]:
    root = space.root
    return {
        "format": FORMAT,
        "data": space.data.digest,
        "model": [
            root.values,
            sorted(root.fixed),
            sorted(map(list, root.relations)),
            *(f"{k} {prior}" for k, prior in root.priors.items()),
        ],
        "candidates": [
            [r.parameter, r.term.describe(["a"] * r.basis.shape[1])] for r in space.relations
        ],
        "covariate terms": _digest(space),
        "start": sorted(space.start),
    } | {name: str(value) for name, value in vars(settings).items() if name != "cores"}


def _same_fit(given: Solution, kept: Solution, *, seeded: bool) -> bool:
    """Whether only Monte Carlo error parts two fits. A seeded search must give the same result
    with a checkpoint as without, so its base must have the same seed too."""
    kinds = {
        (each.precision, each.estimated, bool(each.problem), each.seed * seeded)
        for each in (given, kept)
    }
    gap = 2 * abs(given.log_likelihoods.sum() - kept.log_likelihoods.sum())
    error = np.hypot(np.linalg.norm(given.block_errors), np.linalg.norm(kept.block_errors))
    return len(kinds) == 1 and bool(gap <= _SURE * error + _SHORT_OF_THE_TOP)


def _upgraded(
    arrays: dict[str, np.ndarray], population: Population, prefix: str = ""
) -> dict[str, np.ndarray]:
    """A resumed folder can hold entries of both formats. Those of format 1 have no mark."""
    if "format" in arrays:
        return arrays
    own = [key for key in arrays if key.startswith(prefix) and key.endswith(("theta", "history"))]
    return arrays | {key: np.apply_along_axis(from_log, -1, arrays[key], population) for key in own}


class Journal:
    """A search is a function of its scores, so replaying them resumes it with the same outcome."""

    def __init__(self, folder: PathLike | None) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._seen: Counter[str] = Counter()

    def open(
        self, fit: Fit, space: Space, settings: Settings, *, seeded: bool
    ) -> tuple[Fit, Settings]:
        """Start the record, or check that it is this search's and go back to its base fit and seed."""
        if self._folder is None:
            return fit, settings
        self._folder.mkdir(parents=True, exist_ok=True)
        wanted, found, base = _description(space, settings), self._index(), self._read("base")
        if found is not None:
            # The first release did not record the terms' values.
            found.setdefault("covariate terms", wanted["covariate terms"])
            if (
                found.get("format") == 1
                and base
                and len(base["fingerprint"]) == fit.data.n_subjects
            ):
                # Records were digested in another layout. The fingerprint below checks them.
                found |= {"format": FORMAT, "data": wanted["data"]}
            self._refuse(
                [k for k in wanted if wanted[k] != found.get(k) and (seeded or k != "seed")]
            )
        if found is None or base is None:
            self._begin(fit, wanted)
            return fit, settings
        kept = replace(fit, solution=rebuild(Solution, _upgraded(base, fit.population)))
        if not same_equations(kept.start, kept.fingerprint, base["fingerprint"]):
            self._refuse(["equations"])
        if not _same_fit(fit.solution, kept.solution, seeded=seeded):
            raise ValueError(
                f"{self._folder} holds a search from another base fit, with "
                f"precision={kept.solution.precision:g} and random_seed={kept.random_seed}. Start "
                "from that fit to resume it, or give this search a folder of its own."
            )
        return kept, replace(settings, seed=int(found["seed"]))

    def name(self, task: str) -> str:
        self._seen[task] += 1
        return sha256(f"{task} {self._seen[task]}".encode()).hexdigest()[:_NAME_LENGTH]

    def recall(self, name: str, populations: Iterable[Population]) -> list[Score] | None:
        if self._folder is None or (arrays := self._read(name)) is None:
            return None
        return [
            rebuild(Score, _upgraded(arrays, population, f"{k}."), f"{k}.")
            for k, population in enumerate(populations)
        ]

    def keep(self, name: str, scores: list[Score]) -> None:
        if self._folder is not None:
            arrays = {
                k: v for j, score in enumerate(scores) for k, v in flatten(score, f"{j}.").items()
            }
            self._write(name, arrays | _MARK)

    def _refuse(self, differing: list[str]) -> None:
        if differing:
            raise ValueError(
                f"{self._folder} holds a search with other {', '.join(differing)}. Repeat that "
                "search's call to resume it, or give this one a folder of its own."
            )

    def _begin(self, fit: Fit, description: dict[str, Any]) -> None:
        """Scores whose settings or base fit are lost could be any search's, so they go."""
        index = self._path("search.json")
        for path in index.parent.glob("[0-9a-f]" * _NAME_LENGTH + ".npz"):
            path.unlink()
        solution = replace(fit.solution, optima=(), uncertainty=None)
        self._write("base", flatten(solution) | {"fingerprint": fit.fingerprint} | _MARK)
        with replacing(index) as path:
            path.write_text(json.dumps(description, indent=1))

    def _path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / name

    def _index(self) -> dict[str, Any] | None:
        path = self._path("search.json")
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            if not self._path("base.npz").exists():
                raise ValueError(f"{path} is not a checkpoint's. Choose another folder.") from None
        _warn_of_damage(path)
        return None

    def _read(self, name: str) -> dict[str, np.ndarray] | None:
        path = self._path(f"{name}.npz")
        if not path.exists():
            return None
        content = io.BytesIO(path.read_bytes())
        if not _is_whole(content):
            _warn_of_damage(path)
            return None
        content.seek(0)
        with np.load(content, allow_pickle=False) as arrays:
            return dict(arrays)

    def _write(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        content = io.BytesIO()
        np.savez(content, allow_pickle=False, **arrays)
        with replacing(self._path(f"{name}.npz")) as path:
            path.write_bytes(content.getvalue())


def _is_whole(content: io.BytesIO) -> bool:
    try:
        with zipfile.ZipFile(content) as archive:
            # None has a comment, but a damaged length turns the entries after it into one.
            return archive.testzip() is None and not any(e.comment for e in archive.infolist())
    except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError):
        return False


def _warn_of_damage(path: Path) -> None:
    warnings.warn(f"{path} is damaged. The work that rests on it is done again.", stacklevel=2)
