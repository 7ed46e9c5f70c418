"""Which column plays which role."""

import re
from collections.abc import Iterable, Mapping

# The first name of each role is NONMEM's, and wins over the others.
ROLES = {
    "id": ("ID", "USUBJID", "SUBJID", "SUBJECT", "SUBJ", "PATIENT"),
    "time": ("TIME", "AFRLT", "TAFD", "T"),
    "dv": ("DV", "Y", "CONC", "CONCENTRATION", "OBS", "OBSERVATION", "AVAL"),
    "amt": ("AMT", "AMOUNT"),
    "evid": ("EVID",),
    "mdv": ("MDV",),
    "cmt": ("CMT", "ADM"),
    "rate": ("RATE",),
    "dur": ("DUR", "TINF"),
    "ii": ("II",),
    "addl": ("ADDL",),
    "ss": ("SS",),
    "dvid": ("DVID", "YTYPE", "OBSID"),
    "cens": ("CENS",),
    "limit": ("LIMIT",),
    "blq": ("BLQ", "BQL"),
    "lloq": ("LLOQ", "LOQ"),
    "occ": ("OCC", "OCCASION"),
    "date": ("DATE", "DAT1", "DAT2", "DAT3"),
}
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
REQUIRED = {"id": "the subject", "time": "the time", "dv": "the observed value"}


def named(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that have one of ``names``, in any letter case and with any unit in brackets."""
    wanted = {name.upper() for name in names}
    bare = {column: _UNIT.sub("", column).upper() for column in columns}
    exact = [column for column in bare if column.upper() in wanted]
    return exact or [column for column in bare if bare[column] in wanted]


def assign_roles(columns: list[str], chosen: Mapping[str, str | bool]) -> dict[str, str]:
    """Map each role to its column. ``chosen`` names a column, or switches a role off by False."""
    if unknown := set(chosen) - set(ROLES):
        raise TypeError(f"Unknown option {min(unknown)!r}. The roles are {', '.join(ROLES)}.")
    roles = {}
    for role, name in chosen.items():
        if name is False:
            continue
        found = [name] if name in columns else named(columns, [str(name)])
        if len(found) != 1:
            raise ValueError(f"{role}={name!r} is not one of the columns: {', '.join(columns)}.")
        roles[role] = str(found[0])
    free = [column for column in columns if column not in roles.values()]
    for role, names in ROLES.items():
        if role in chosen:
            continue
        found = named(free, names[:1]) or named(free, names[1:])
        if len(found) > 1:
            raise ValueError(
                f"Columns {' and '.join(found)} could each be {names[0]}. "
                f"Choose one, as in {role}={found[0]!r}."
            )
        if found:
            roles[role] = found[0]
        elif role in REQUIRED:
            design = " For a design with nothing observed yet, pass dv=False." * (role == "dv")
            raise ValueError(
                f"There is no {names[0]} column among {', '.join(columns)}. "
                f"Name the column that holds {REQUIRED[role]} with {role}='...'.{design}"
            )
    return roles
