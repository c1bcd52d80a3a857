"""Whether training helped: models against their start, on the same prompts and random draws.

Each figure is a weighted sum over responses, and its standard error is taken over prompts, since
a prompt's responses are not independent. A gain is the mean of differences between responses that
share a prompt and a draw, so whatever the two models have in common drops out of its error.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minirlhf.common.console import printable
from minirlhf.common.stats import margin_95, shown

FEW = 5  # prompts. So few tell nothing of others, and errors are then those of sampling alone
Array = NDArray[Any]
Outcomes = dict[str, list[float]]  # for each response: reward, length, characters, eos_rate, any kl
Line = dict[str, Any]
COLUMNS = {"reward": "+.3f", "gain": "+.3f", "win_rate": ".0%", "kl": ".2f", "length": ".1f"}
COLUMNS |= {"eos_rate": ".0%"}
HEADINGS = ["Model", "Reward", "Gain", "Wins", "KL", "Tokens", "End"]


def best_of(n: int, pool: Outcomes, repeats: int) -> Outcomes:
    """The best of each run of n responses, each so many times over."""
    rewards = np.reshape(pool["reward"], (-1, n))
    picks = (rewards.argmax(-1) + n * np.arange(len(rewards))).repeat(repeats)
    return {name: np.asarray(values)[picks].tolist() for name, values in pool.items()}


def kl_bound(n: int) -> float:
    """Best-of-n is never further than this from the model that it samples (Beirami et al. 2024)."""
    return math.log(n) - (n - 1) / n


def against(name: str, own: Outcomes, start: Outcomes, prompts: Sequence[int]) -> Line:
    """A model's figures. `prompts` has a number for each response, the same for the same prompt."""
    groups = np.unique(prompts, return_inverse=True)[1]
    gain = np.subtract(own["reward"], start["reward"])
    each = {key: np.asarray(own[key], float) for key in COLUMNS if key in own}
    each |= {"gain": gain, "win_rate": (np.sign(gain) + 1) / 2}
    line: Line = {"model": name} | dict.fromkeys(COLUMNS)
    for key, values in each.items():
        line[key] = float(values.mean())
        line[f"{key}_error"], freedom = _error((values - values.mean()) / len(values), groups)
    if like := _at_like_length(gain, own, start):
        line["like_length_gain"], line["like_length_gain_error"] = (
            like[0],
            _error(like[1], groups)[0],
        )
    rounding = 1e-9 * float(np.abs(gain).max())
    line["verdict"] = _verdict(line, freedom, rounding)
    return line | {"prompts": int(groups.max()) + 1, "responses": len(groups)}


def _error(terms: Array, groups: Array) -> tuple[float | None, int]:
    """The standard error of a sum whose terms err by so much, and its degrees of freedom."""
    sizes, sums = np.bincount(groups), np.bincount(groups, terms)
    if len(sizes) < FEW and sizes.min() > 1:
        squares = np.bincount(groups, (terms - (sums / sizes)[groups]) ** 2)
        return math.sqrt((squares * sizes / (sizes - 1)).sum()), len(terms) - len(sizes)
    freedom = len(sizes) - 1
    return (math.sqrt((sums**2).sum() * len(sizes) / freedom) if freedom else None), freedom


def _at_like_length(gain: Array, own: Outcomes, start: Outcomes) -> tuple[float, Array] | None:
    """g in gain = g + f(own length) - f(start's length), and each response's part in its error.

    f is fitted too: a broken line in tokens, plus a slope in characters. If the two models' lengths
    hardly overlap, f can explain any gain, and there is no answer.
    """
    tokens = [np.subtract(x["length"], x["eos_rate"]) for x in (own, start)]
    corners = np.quantile(tokens, [0, 0.25, 0.5, 0.75])
    ours, theirs = (np.maximum(x[:, None] - corners, 0) for x in tokens)
    lengths = np.c_[ours - theirs, np.subtract(own["characters"], start["characters"])]

    def unexplained(values: Array) -> Array:
        return values - lengths @ np.linalg.lstsq(lengths, values, rcond=None)[0]

    weights, rest = unexplained(np.ones_like(gain)), unexplained(gain)
    if (worth := weights @ weights) < 4:  # in pairs of like length
        return None
    like = float(weights @ rest / worth)
    return like, weights * (rest - like * weights) / worth


def _verdict(line: Line, freedom: int, rounding: float) -> str:
    def sign(key: str) -> float:
        """1 or -1 if the 95% interval leaves out 0, and else 0."""
        error = line[f"{key}_error"]
        clear = error is not None and abs(line[key]) > margin_95(error, freedom) + rounding
        return math.copysign(clear, line[key])

    gain = shown(line, "gain", "+.3f")
    if line["gain_error"] is None:
        return f"gains {gain} on one response, which tells nothing."
    if not sign("gain"):
        return f"is not shown to differ from the start: its gain of {gain} is within noise."
    told = "is better than the start" if sign("gain") > 0 else "is worse than the start"
    told += f": its gain of {gain} is beyond noise"
    if "like_length_gain" not in line:
        return f"{told}, but too few responses are of like length to rule length out."
    like = f"between responses of like length ({shown(line, 'like_length_gain', '+.3f')})"
    if sign("like_length_gain") == sign("gain"):
        return f"{told}, and survives {like}."
    return f"{told}, but does not survive {like}, so length may be all that changed."


def _cells(line: Line) -> list[str]:
    figures = ["-" if line.get(k) is None else shown(line, k, form) for k, form in COLUMNS.items()]
    if "kl_bound" in line:
        figures[3] = f"at most {line['kl_bound']:.2f}"
    return [printable(line["model"]).replace("\n", "\\n"), *figures]


def rows(lines: list[Line]) -> list[list[str]]:
    """The first line is the start's."""
    return [HEADINGS, _cells(lines[0] | {"gain": None, "win_rate": None}), *map(_cells, lines[1:])]


def table(lines: list[Line]) -> str:
    cells = rows(lines)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    told = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells]
    verdicts = [f"{row[0]} {line['verdict']}" for row, line in zip(cells[1:], lines, strict=True)]
    return "\n".join([*told, about(lines[0]), "", *verdicts[1:]])


def about(line: Line) -> str:
    few = line["prompts"] < FEW and line["responses"] > line["prompts"]
    over = "of the sampling alone, so they say nothing of other prompts" if few else "over prompts"
    counts = f"Responses from each: {line['responses']:,}. Distinct prompts: {line['prompts']:,}."
    return f"{counts} After +- comes one standard error, {over}."
