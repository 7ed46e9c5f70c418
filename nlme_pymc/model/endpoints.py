"""Match the endpoints of a study to those of a model."""

from nlme_pymc.data.cells import label
from nlme_pymc.data.records import Data
from nlme_pymc.dynamics.routing import all_routes, routes_of
from nlme_pymc.model.columns import with_columns
from nlme_pymc.model.model import Model


def _are_all_central(model: Model, data: Data) -> bool:
    """Whether the observations differ only in writing the central compartment as CMT 0 or by its
    own number. It is the default one in NONMEM's library."""
    if "dvid" in data.roles or len(data.endpoints) != 2 or "0" not in data.endpoints:
        return False
    records, system = data.records, model.trace.structure.system
    other = next(cmt for cmt in data.observations.cmt if label(cmt) != "0")
    found = routes_of(system, other, list(records.cmt[records.evid.isin([1, 4])].unique()))
    return {all_routes(system)[k].state for k in found} == {"central"}


def observed_by(model: Model, data: Data) -> Data:
    """``data`` with just the endpoints that ``model`` describes, and the columns that it adds."""
    if not isinstance(model, Model) or not isinstance(data, Data):
        raise TypeError("Pass an nl.Model, then an nl.Data: nl.Data(frame) or nl.read_data(path).")
    return with_columns(_with_its_endpoints(model, data), model.columns)


def _with_its_endpoints(model: Model, data: Data) -> Data:
    if len(model.observations) == 1 and not data.endpoints_are_named:
        if len(data.endpoints) == 1:
            return data
        if _are_all_central(model, data):
            return data.merged_endpoints()
    wanted = ", ".join(model.observations)
    common = [name for name in data.endpoints if name in model.observations]
    if common:
        return data if len(common) == len(data.endpoints) else data.select(*common)
    if "dv" not in data.roles and len(data.endpoints) == 1 and not data.endpoints_are_named:
        raise ValueError(
            f"Say which endpoint each time is for, among {wanted}: give times= as a dict in "
            "nl.design, or add a DVID column that holds these names."
        )
    problem = (
        f"The model observes {wanted}, but the data's endpoints are {', '.join(data.endpoints)}"
    )
    if data.endpoints_are_named:
        raise ValueError(f"{problem}. Use the model's names in endpoints=, or in times=.")
    column = data.roles.get("dvid") or data.roles.get("cmt")
    if column is None or ("dvid" not in data.roles and len(data.endpoints) == 1):
        raise ValueError(
            f"The model observes {wanted}, but no column says which one each row is. Name that "
            "column with dvid='...'. If all are the same one, name it with endpoints={'1': '...'}."
        )
    blanks = ", ".join(f"{code!r}: '...'" for code in data.endpoints)
    raise ValueError(
        f"{problem}. Only you know what each code in {column} measures. Name them when reading, "
        f"with endpoints={{{blanks}}}, and use the model's name for each that it describes."
    )
