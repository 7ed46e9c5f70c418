"""Prediction correction (Bergstrand and others 2011): how, and for which endpoints."""

from typing import Literal

import numpy as np
import pandas as pd
import pytensor.scalar as ps
from pytensor.graph.traversal import ancestors

from nlme_pymc.compiler.source import Tensor
from nlme_pymc.dynamics.system import states_in
from nlme_pymc.engine.compiled import FITTING_TOLERANCE, CompiledModel
from nlme_pymc.engine.endpoints import Endpoint
from nlme_pymc.model.custom import Custom
from nlme_pymc.model.discrete import Binary, Ordinal
from nlme_pymc.model.errors import LogError
from nlme_pymc.model.events import TimeToEvent
from nlme_pymc.model.observations import Observation

type Correction = Literal["none", "proportional", "additive"]

_LOGARITHMS = (ps.Log, ps.Log2, ps.Log10, ps.Log1p)
_KEEP_A_SCALE = (ps.Add, ps.Sub, ps.Neg, ps.Switch, ps.Maximum, ps.Minimum, ps.Clip, ps.Cast)


def _is_logarithm(output: Tensor, time: Tensor) -> bool:
    """Whether an output is written as the logarithm of a curve, up to a shift and a factor."""

    def moves(part: Tensor) -> bool:
        return bool(states_in([part])) or time in ancestors([part])

    if output.owner is None:
        return False
    op, inputs = getattr(output.owner.op, "scalar_op", None), output.owner.inputs
    if isinstance(op, ps.Mul | ps.TrueDiv):
        moving = [part for part in inputs if moves(part)]
        divides = isinstance(op, ps.TrueDiv) and moves(inputs[1])
        return len(moving) == 1 and not divides and _is_logarithm(moving[0], time)
    if isinstance(op, _KEEP_A_SCALE):
        return any(_is_logarithm(part, time) for part in inputs)
    return isinstance(op, _LOGARITHMS)


def can_correct(model: Observation, observed: pd.Series) -> bool:
    """Categories and events have no scale to correct."""
    if isinstance(model, Custom) and model.is_discrete:
        return not observed.isin([0, 1]).all()
    return not isinstance(model, Binary | Ordinal | TimeToEvent)


def choose_correction(
    compiled: CompiledModel, endpoint: Endpoint, pred: np.ndarray, wanted: bool | str
) -> Correction:
    model, rows = endpoint.observation, compiled.data.observations.iloc[endpoint.rows]
    if not (wanted and can_correct(model, rows.dv)):
        return "none"
    if not np.isfinite(pred).all():
        subject = compiled.data.subjects[rows.subject.iloc[np.isfinite(pred).argmin()]]
        raise ValueError(
            f"{endpoint.name!r} has no finite PRED for subject {subject}, so it cannot be "
            "corrected. Leave out prediction_corrected=, and stratify instead."
        )
    # A curve that has decayed to 0 can end a rounding error below it.
    negative = pred.min() < -FITTING_TOLERANCE * abs(pred).max()
    if wanted == "proportional" and negative:
        raise ValueError(
            f"PRED of {endpoint.name!r} goes down to {pred.min():.3g}, so a ratio to it means "
            "nothing. Pass prediction_corrected='additive'."
        )
    if isinstance(wanted, str):
        return "additive" if wanted == "additive" else "proportional"
    trace = compiled.model.trace
    outputs = [trace.outputs[k] for k in model.arguments(endpoint.name) if k in trace.outputs]
    logged = any(_is_logarithm(output, trace.structure.time) for output in outputs)
    logged &= not (model.is_discrete or isinstance(model, LogError))
    return "additive" if negative or logged else "proportional"


def corrected(values: np.ndarray, pred: np.ndarray, correction: Correction) -> np.ndarray:
    """One bin's ``values``, by row on the last axis, as if each row had the bin's median PRED."""
    if correction == "additive":
        return np.asarray(values + (np.median(pred) - pred))
    if correction == "proportional" and (pred > 0).all():
        return np.asarray(values / pred * np.median(pred))
    # Rows whose PRED is 0 are binned apart, so that they already have their bin's median.
    return values
