"""Means of held-out figures, with their standard errors."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

# For each independent draw, such as a row: the sum of its values, and how many there are.
Sums = tuple[ArrayLike, ArrayLike]


def with_errors(figures: Mapping[str, Sums]) -> dict[str, float]:
    """Each figure's mean and, from two draws on, its standard error as NAME_error.

    A row's tokens are not independent, so the spread is measured between rows.
    """
    result = {}
    for name, sums in figures.items():
        totals, counts = (np.asarray(part).astype(float) for part in sums)
        n, count = len(totals), max(1, float(counts.sum()))
        result[name] = mean = float(totals.sum()) / count
        if n > 1:
            squares = float(((totals - mean * counts) ** 2).sum())
            result[f"{name}_error"] = math.sqrt(squares * n / (n - 1)) / count
    return result


def shown(figures: dict[str, float], name: str, form: str = ".3f") -> str:
    error = figures.get(f"{name}_error")
    return f"{figures[name]:{form}}" + ("" if error is None else f" +- {error:{form.lstrip('+')}}")


def margin_95(error: float, freedom: int) -> float:
    """Half of a 95% interval: Student's t, to 1%, for so many degrees of freedom."""
    few = {1: 12.71, 2: 4.30, 3: 3.18}
    return error * few.get(freedom, 1.96 + 2.37 / freedom + 3.4 / freedom**2)
