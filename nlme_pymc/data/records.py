"""A study's records, checked once and never changed."""

import copy
from collections.abc import Collection, Mapping
from functools import cached_property
from hashlib import sha256
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from nlme_pymc.data import cells, joining
from nlme_pymc.data.clock import elapsed_hours
from nlme_pymc.data.columns import assign_roles
from nlme_pymc.data.events import build_records, with_occasions
from nlme_pymc.data.gaps import read_covariates
from nlme_pymc.data.measurements import LimitMeaning, truncation
from nlme_pymc.data.periods import check_times
from nlme_pymc.data.summary import Summary, summarise
from nlme_pymc.data.table import Table

_USUAL_MISSING_CODES = (-99, -999, -9999)


class Data:
    """NONMEM-style event records: doses, observations and covariates, one subject after another.

    Parameters
    ----------
    frame
        One row for each event. Roles are found from the header in any letter case. Every other
        column is a covariate.
    endpoints
        Names for the codes in DVID, as in ``{1: "cp", 2: "pca"}``.
    missing
        Values that mean missing, besides an empty cell and ``"."``.
    carry
        Which row's covariates hold between two rows: the later one's (``"backward"``, as in
        NONMEM) or the earlier one's (``"forward"``, as in Monolix).
    gaps
        What the empty cells of a covariate stand for, as in ``{"FED": 0, "RACE": "previous"}``.
        By default they repeat the subject's previous value, unless the column looks like a flag.
    washout
        False says that a subject's occasions share one clock. Otherwise an occasion that restarts
        the clock is a reset, as in Monolix.
    limit_means
        ``"interval"`` if LIMIT only closes a censored interval, as in Monolix. ``"truncation"`` if
        no value can lie beyond it, as in nlmixr2 (Beal's M2 and M4).
    lloq
        The limit of quantification for rows flagged in BLQ: a number, or a column.
    date_order
        ``"dmy"`` or ``"mdy"``, where the dates could be either. Clock times become hours since
        each subject's first record.
    **roles
        A column for a role (``id=``, ``time=``, ``dv=``, ``amt=``, ...), or False for none.

    Attributes
    ----------
    records : pandas.DataFrame
        The events by role, under the index of their source rows.
    covariates : pandas.DataFrame
        The other columns, row for row, with gaps filled from the same subject.
    subjects : pandas.Index
        The subjects' labels, in file order.
    filled : dict
        How many cells of each covariate were filled in.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        *,
        endpoints: Mapping[Any, str] | None = None,
        missing: Collection[Any] = (),
        carry: Literal["backward", "forward"] = "backward",
        gaps: Mapping[str, Any] | None = None,
        washout: bool = True,
        limit_means: LimitMeaning | None = None,
        lloq: float | str | None = None,
        date_order: str | None = None,
        **roles: str | bool,
    ) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise TypeError("Data takes a pandas DataFrame. For a file, use nl.read_data(path).")
        if carry not in ("backward", "forward"):
            raise ValueError(f"carry must be 'backward' or 'forward', not {carry!r}.")
        if frame.empty:
            raise ValueError("The table has no rows. Check the file, and any filter applied to it.")
        missing = cells.missing_codes(missing)
        frame = frame.rename(columns=lambda name: str(name).strip())
        cells.refuse_repeated(frame.columns)
        if isinstance(lloq, str):
            roles, lloq = roles | {"lloq": lloq}, None
        self.carry, self.endpoints_are_named = carry, endpoints is not None
        table = Table(frame, assign_roles(list(frame.columns), roles), roles, missing)
        table.refuse_unsupported()
        table.drop_ignored_rows()
        subject, time, date = (table.frame.get(table.roles.get(r)) for r in ("id", "time", "date"))
        hours = elapsed_hours(subject, time, date, date_order, wanted="date" in roles)
        table.frame[time.name] = hours
        named_codes = [cells.label(code) for code in endpoints or ()]
        records, self.subjects = build_records(table, lloq, limit_means, named_codes)
        self.records = with_occasions(table, records, washout=washout)
        check_times(table, self.records, self.subjects)
        self.covariates, self.filled, self.unsettled = read_covariates(
            table, self.records, gaps or {}
        )
        self.roles, self.dropped = table.roles, dict(table.dropped)
        self._refuse_missing_codes()
        self._name_endpoints(endpoints)
        self._drop_unobserved_subjects()

    @classmethod
    def assembled(
        cls,
        *,
        records: pd.DataFrame,
        covariates: pd.DataFrame,
        subjects: pd.Index,
        roles: dict[str, str],
        carry: Literal["backward", "forward"],
        endpoints_are_named: bool,
        dropped: dict[str, int],
        filled: dict[str, int],
        unsettled: dict[str, int],
    ) -> Self:
        """A study from records that were read and checked before."""
        data = object.__new__(cls)
        data.records, data.covariates, data.subjects = records, covariates, subjects
        data.roles, data.carry, data.endpoints_are_named = roles, carry, endpoints_are_named
        data.dropped, data.filled, data.unsettled = dropped, filled, unsettled
        return data

    @property
    def n_subjects(self) -> int:
        return len(self.subjects)

    @property
    def n_doses(self) -> int:
        return int((self.records.evid.isin([1, 4]) * (1 + self.records.addl)).sum())

    @property
    def n_observations(self) -> int:
        return int(self.records.observed.sum())

    @cached_property
    def observations(self) -> pd.DataFrame:
        """The observed records, in file order."""
        records = self.records
        opening = records.time.to_numpy()[self.first_records][records.subject]
        return records.assign(at_first_time=records.time == opening)[records.observed]

    @cached_property
    def endpoints(self) -> tuple[str, ...]:
        return tuple(sorted(self.observations.endpoint.unique()))

    def select(self, *endpoints: Any) -> Self:
        """The same study with only these endpoints observed."""
        names = [cells.label(name) for name in endpoints]
        if not names or not set(names) <= set(self.endpoints):
            raise ValueError(f"Select among the endpoints {self.endpoints}, not {endpoints}.")
        observed = self.records.observed & self.records.endpoint.isin(names)
        selected = self._edited(records=self.records.assign(observed=observed))
        selected._drop_unobserved_subjects()
        return selected

    def merged_endpoints(self) -> Self:
        """The same study with all its observations as one endpoint."""
        return self._edited(records=self.records.assign(endpoint="1"))

    def summary(self) -> Summary:
        """How the table was understood: roles, counts, dropped rows, and the covariates."""
        return summarise(self)

    def with_observations(self, values: Any, *, censored: bool = False) -> Self:
        """The same study with other observed values, in file order, such as simulated ones.

        A Series that has the observations' own row labels is matched by them. The new values count
        as measured, unless the rows stay ``censored`` as they were.
        """
        rows = self.observations.index
        if isinstance(values, pd.Series) and rows.is_unique and values.index.is_unique:
            values = values[rows] if set(values.index) == set(rows) else values
        values, dv = np.asarray(values, float), self.records.dv.to_numpy().copy()
        if values.shape != (self.n_observations,) or not np.isfinite(values).all():
            raise ValueError(
                f"Give one finite value for each of {self.n_observations} observations."
            )
        dv[self.records.observed] = values
        if censored:
            return self._edited(records=self.records.assign(dv=dv))
        limit = self.records.limit.where(truncation(self.records) != 0)
        return self._edited(records=self.records.assign(dv=dv, cens=0, limit=limit))

    @property
    def stretches(self) -> np.ndarray:
        """For each record, the number of its run of records on one subject's one clock."""
        subject, time = self.records.subject.to_numpy(), self.records.time.to_numpy()
        return np.cumsum((np.diff(subject, prepend=-1) > 0) | (np.diff(time, prepend=0) < 0)) - 1

    def split_at_resets(self) -> tuple[Self, np.ndarray]:
        """Each period between resets as a subject of its own, under its subject's label, and the
        position of that subject. A period with no observation is left out."""
        records = self.records
        opens = (records.evid.to_numpy() >= 3) | (np.diff(records.subject, prepend=-1) > 0)
        owners = records.subject.to_numpy()[opens]
        split = self._edited(
            records=records.assign(subject=np.cumsum(opens) - 1), subjects=pd.Index(owners)
        )
        split._drop_unobserved_subjects()
        owners = split.subjects.to_numpy()
        return split._edited(subjects=self.subjects[owners]), owners

    def sampled_at(self, times: np.ndarray, endpoint: str) -> Self:
        """The same doses and covariates, observed only at ``times``, which has a row for each
        stretch. A new row comes after those at its time, and has the covariates in force then."""
        records, count, stretches = self.records, len(self.records), self.stretches
        stretch = np.append(stretches, np.repeat(np.arange(len(times)), times.shape[1]))
        time = np.append(records.time, times)
        order = np.lexsort((time, stretch))
        nearby = pd.Series(np.where(order < count, order, np.nan)).groupby(stretch[order])
        earlier, later = nearby.ffill(), nearby.bfill()
        tied = earlier.where(time[earlier.fillna(0).astype(int)] == time[order])
        source = (
            tied.fillna(later if self.carry == "backward" else earlier)
            .fillna(earlier)
            .fillna(later)
        )
        rows, new = source.to_numpy(int), order >= count
        sampled = records.iloc[rows].assign(
            time=time[order], observed=new, endpoint=endpoint, dv=np.nan, cens=0, limit=np.nan
        )
        sampled.loc[new, ["evid", "amt", "rate", "dur", "ss", "addl", "ii"]] = 0
        # A column of names alone is text to pandas, which would refuse the 0.
        sampled["cmt"] = np.where(new, 0.0, sampled.cmt.to_numpy())
        return self._edited(
            records=sampled, covariates=self.covariates.iloc[rows], endpoints_are_named=True
        )

    def resample(self, subjects: np.ndarray) -> Self:
        """A study of the subjects at these positions, repeats included, labelled from 1."""
        counts = np.diff(self.first_records, append=len(self.records))[subjects]
        offsets = self.first_records[subjects] - (np.cumsum(counts) - counts)
        rows = np.arange(counts.sum()) + np.repeat(offsets, counts)
        return self._edited(
            records=self.records.iloc[rows].assign(
                subject=np.repeat(np.arange(len(counts)), counts)
            ),
            covariates=self.covariates.iloc[rows],
            subjects=pd.RangeIndex(1, len(counts) + 1, name="subject"),
        )

    def repeated(self, times: int) -> Self:
        """Each subject so many times in a row, under its own label."""
        subjects = np.repeat(np.arange(self.n_subjects), times)
        return self.resample(subjects)._edited(subjects=self.subjects[subjects])

    @property
    def digest(self) -> str:
        """A SHA-256 hash of what the records say, whatever file or frame they came from."""
        total = sha256(self.carry.encode())
        for name, column in [*self.records.items(), *self.covariates.items(), ("", self.subjects)]:
            if pd.api.types.is_numeric_dtype(column):
                content = np.nan_to_num(np.asarray(column, "<f8"), nan=-np.inf).tobytes()
            else:
                content = "\0".join(map(str, column)).encode()
            total.update(str(name).encode() + content)
        return total.hexdigest()

    def join(self, table: pd.DataFrame, *, missing: Collection[Any] = ()) -> Self:
        """Add covariates from a table with a row for each subject, such as ``fit.modes``, or for
        each record, with ID and TIME, such as ``fit.table(...)``.

        The subjects are in its index, or in a column named like the data's own ID column.
        """
        return joining.joined(self, table, missing)

    def with_covariates(self, columns: Mapping[str, np.ndarray]) -> Self:
        """The study with further covariates, each with a value for every record."""
        return self._edited(covariates=self.covariates.assign(**columns))

    @property
    def baseline(self) -> pd.DataFrame:
        """The covariates at each subject's first record, indexed by its label."""
        return self.covariates.iloc[self.first_records].set_axis(self.subjects)

    def column(self, name: str) -> pd.Series:
        """A covariate, with a value for each record."""
        if name not in self.covariates and name in self.unsettled:
            raise ValueError(
                f"{name} looks like a flag that is written only where it is set: NONMEM would read "
                f"its {self.unsettled[name]} gaps as 0, and Monolix as the previous value. Read the "
                f"data with gaps={{{name!r}: 0}} or gaps={{{name!r}: 'previous'}}."
            )
        if name not in self.covariates:
            known = ", ".join(self.covariates.columns) or "none"
            raise ValueError(f"The data have no covariate {name!r}. Their covariates: {known}.")
        return self.covariates[name]

    def numeric(self, name: str) -> np.ndarray:
        """A covariate that must hold numbers."""
        hint = f" If {name} holds categories, use nl.categorical({name!r})."
        return np.asarray(cells.numbers(self.column(name), (), hint=hint))

    def varies(self, name: str) -> bool:
        """Whether a covariate changes within any subject."""
        if name not in self._varying:
            codes = pd.factorize(self.column(name))[0]
            self._varying[name] = bool(
                (codes != codes[self.first_records][self.records.subject]).any()
            )
        return self._varying[name]

    def varying_like(self, whole: "Data") -> Self:
        """This part of a study, in which a covariate counts as changing if it does in the whole.
        A model then divides its effects between subjects and records as it does there."""
        return self._edited(_varying={name: whole.varies(name) for name in whole.covariates})

    @cached_property
    def _varying(self) -> dict[str, bool]:
        return {}

    @cached_property
    def first_records(self) -> np.ndarray:
        """The position of each subject's first record."""
        return np.flatnonzero(np.diff(self.records.subject, prepend=-1))

    def labels_where(self, flagged: Any) -> str:
        """The subjects that have a flagged record, for a message."""
        return cells.listing(self.subjects[np.unique(self.records.subject.to_numpy()[flagged])])

    def __repr__(self) -> str:
        return (
            f"<Data: {self.n_subjects} subjects, {self.n_doses} doses, "
            f"{self.n_observations} observations of {', '.join(self.endpoints)}; "
            f"covariates: {', '.join(self.covariates) or 'none'}>"
        )

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _edited(self, **changes: Any) -> Self:
        edited = copy.copy(self)
        for name in ("observations", "endpoints", "first_records", "_varying"):
            vars(edited).pop(name, None)
        vars(edited).update(changes)
        return edited

    def _refuse_missing_codes(self) -> None:
        columns = self.covariates.select_dtypes(float)
        columns[self.roles.get("dv", "DV")] = self.records.dv.to_numpy()
        for name in columns:
            values = columns[name].to_numpy()
            coded = np.isin(values, _USUAL_MISSING_CODES)
            # A column that has other values far below zero may really reach these.
            if coded.any() and not (values[~coded] < -20).any():
                code = int(values[coded][0])
                cells.refuse(
                    columns,
                    coded,
                    f"{name} is {code} for subject {self.labels_where(coded)}. "
                    f"If that means missing, pass missing=[{code}].",
                )

    def _name_endpoints(self, endpoints: Mapping[Any, str] | None) -> None:
        if endpoints is None:
            return
        names = {cells.label(code): name for code, name in endpoints.items()}
        codes = self.records.endpoint[self.records.observed].unique()
        if unnamed := sorted(set(codes) - set(names)):
            default = " CMT 0, or none, is the default compartment: give it that one's name."
            raise ValueError(
                f"endpoints= has no name for code {unnamed[0]}. Name every code."
                + default * (unnamed[0] == "0" and "dvid" not in self.roles)
            )
        self.records["endpoint"] = self.records.endpoint.map(names).fillna("").to_numpy()

    def _drop_unobserved_subjects(self) -> None:
        subject = self.records.subject.to_numpy()
        kept = np.bincount(subject, self.records.observed) > 0
        if not kept.any():
            raise ValueError("The data have no observations: rows with EVID 0, MDV 0 and a DV.")
        self.dropped = self.dropped | {
            "subjects with no observation": int((~kept).sum())
            + self.dropped.get("subjects with no observation", 0)
        }
        renumbered = (np.cumsum(kept) - 1)[subject]
        self.records = self.records.assign(subject=renumbered)[kept[subject]]
        self.covariates = self.covariates[kept[subject]]
        self.subjects = self.subjects[kept]
        vars(self).pop("first_records", None)
