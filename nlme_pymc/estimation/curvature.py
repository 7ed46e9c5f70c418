"""Second derivatives of subjects' log-likelihoods, by differences of their exact gradients."""

import numpy as np

from nlme_pymc.engine.study import Study


def step_sizes(information: np.ndarray, x: np.ndarray) -> np.ndarray:
    """For each entry of ``x``, a step that is small for the best-informed subject."""
    largest = np.diagonal(information, axis1=1, axis2=2).max(axis=0)
    return np.asarray(3e-3 / np.sqrt(largest + 1 / np.maximum(abs(x).max(axis=0), 1.0) ** 2))


def curvature(
    study: Study, x: np.ndarray, segments: np.ndarray, steps: np.ndarray, *, structural: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """At ``x`` (subjects, points, entries): log-likelihoods, and each subject's mean gradient and
    mean negative Hessian along its ``steps`` (subjects, directions, entries), in units of steps."""
    offsets = np.concatenate([np.zeros((len(steps), 1, x.shape[2])), steps], axis=1)
    subjects = np.arange(len(x))[:, None, None]
    points = x[:, :, None] + offsets[:, None]
    values, gradients = study.evaluate(points, subjects, segments, structural=structural)
    usable = np.isfinite(values).all(axis=2)
    shares = usable / np.maximum(usable.sum(axis=1, keepdims=True), 1)
    along = np.einsum("np,npkd->nkd", shares, gradients) @ steps.swapaxes(1, 2)
    hessian = along[:, :1] - along[:, 1:]
    return values[:, :, 0], along[:, 0], 0.5 * (hessian + hessian.swapaxes(1, 2))


def positive(matrix: np.ndarray, floor: float = 1e-8) -> np.ndarray:
    """``matrix`` with its eigenvalues made positive, whatever the units of its rows."""
    scale = np.sqrt(abs(np.diagonal(matrix)))
    scale = np.outer(*[np.where(scale > 0, scale, 1.0)] * 2)
    values, vectors = np.linalg.eigh(matrix / scale)
    return np.asarray((vectors * np.maximum(abs(values), floor)) @ vectors.T * scale)


def summed_form(left: np.ndarray, matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sum over subjects of ``left.T @ matrix @ right``."""
    return np.asarray(np.tensordot(left, matrices @ right, axes=([0, 1], [0, 1])))
