"""Means of held-out figures, with their standard errors."""

import math

from torch import Tensor

# For each independent draw, such as a row: the sum of its values, and how many there are.
Sums = tuple[Tensor, Tensor]


def with_errors(figures: dict[str, Sums]) -> dict[str, float]:
    """Each figure's mean and, from two draws on, its standard error as NAME_error.

    A row's tokens are not independent, so the spread is measured between rows.
    """
    result = {}
    for name, (totals, counts) in figures.items():
        totals, counts, n = totals.double(), counts.double(), len(totals)
        result[name] = mean = (totals.sum() / counts.sum()).item()
        if n > 1:
            squares = ((totals - mean * counts) ** 2).sum().item()
            result[f"{name}_error"] = math.sqrt(squares * n / (n - 1)) / counts.sum().item()
    return result


def shown(figures: dict[str, float], name: str, form: str = ".3f") -> str:
    error = figures.get(f"{name}_error")
    return f"{figures[name]:{form}}" + ("" if error is None else f" +- {error:{form.lstrip('+')}}")
