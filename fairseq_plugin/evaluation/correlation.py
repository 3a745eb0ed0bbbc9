"""Correlations between a regressor's predictions and the references, in percent."""

import numpy as np
from numpy.typing import ArrayLike

from fairseq_plugin.evaluation.metrics import Metrics


def _compute_pearson(x: np.ndarray, y: np.ndarray) -> float:
    """Returns 0 if either variable is constant."""
    x = x - x.mean()
    y = y - y.mean()
    return float(100 * x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Tied values get the mean of their ranks."""
    _, unique_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[unique_indices]


def compute_correlations(predictions: ArrayLike, references: ArrayLike) -> dict[str, float]:
    """Returns the "spearman" and "pearson" correlations of two vectors, in percent."""
    x = np.asarray(predictions, np.float64)
    y = np.asarray(references, np.float64)
    return {"spearman": _compute_pearson(_compute_ranks(x), _compute_ranks(y)), "pearson": _compute_pearson(x, y)}


def compute_regression_metrics(predictions: np.ndarray, references: np.ndarray) -> Metrics:
    """Returns both correlations and the mean absolute error."""
    correlations = compute_correlations(predictions, references)
    return {
        "spearman": correlations["spearman"],
        "pearson": correlations["pearson"],
        "mean_error": float(np.abs(predictions - references).mean()),
    }
