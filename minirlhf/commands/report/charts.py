"""The curves that matter, each with all runs overlaid."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from minirlhf.commands.report.runs import ONLINE, RunLog

# Okabe and Ito's colours, which people with any common colour blindness can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
POINTS = 400  # the most that a curve is drawn with


@dataclass(frozen=True)
class Chart:
    title: str
    advice: str
    y: str
    stages: tuple[str, ...] = ONLINE
    x: str = "step"


PAIRS = ("Reward model", "DPO")
CHARTS = [
    Chart("Reward", "Should rise, on held-out prompts too.", "reward"),
    Chart("KL", "Should level off at the dashed target.", "kl"),
    Chart("Reward against KL", "Higher and further left is better.", "reward", x="kl"),
    Chart("KL coefficient", "A steep climb means a gamed reward.", "kl_coef"),
    Chart("Length", "Tokens. A steady fall or rise may be a shortcut.", "length"),
    Chart("Responses that end", "The rest were cut off at --max-new-tokens.", "eos_rate"),
    Chart("Repetition", "Should stay near where it began.", "repetition"),
    Chart("Entropy", "Falls slowly. Near 0 is a collapse.", "entropy"),
    Chart("Clip fraction", "Over about 0.2, lower --lr or --ppo-epochs.", "clip_fraction"),
    Chart("Explained variance", "The critic's fit. Should rise above 0.", "explained_variance"),
    Chart("Loss", "If the held-out loss turns up, stop sooner.", "loss", ("SFT", *PAIRS)),
    Chart("Accuracy", "How often the chosen response scores higher.", "accuracy", PAIRS),
    Chart("Margin", "By how much it does.", "margin", PAIRS),
    Chart("Longer wins", "Accuracy should beat this.", "length_accuracy", ("Reward model",)),
    Chart("Chosen log-prob", "If it keeps falling, add --nll-weight.", "logp_chosen", ("DPO",)),
    Chart("Rejected log-prob", "Should fall faster than the chosen.", "logp_rejected", ("DPO",)),
    Chart("Gradient norm", "Spikes call for a lower --lr.", "grad_norm", ("SFT", *ONLINE, *PAIRS)),
]


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def draw_all(runs: list[RunLog]) -> Iterator[tuple[Chart, bytes]]:
    """Each chart that any run has points for, as SVG."""
    for chart in CHARTS:
        shown = {n: run for n, run in enumerate(runs) if run.stage in chart.stages}
        if any(run.curve(chart.y, chart.x) for run in shown.values()):
            yield chart, _draw(chart, shown)


def _draw(chart: Chart, runs: dict[int, RunLog]) -> bytes:
    figure = Figure(figsize=(4, 2.5))
    axes = figure.add_axes((0.15, 0.17, 0.82, 0.79))
    for number, run in runs.items():
        if len(points := np.array(run.curve(chart.y, chart.x))):
            raw, smooth = _means(points, POINTS), _means(points, 20 if len(points) < 1000 else 50)
            axes.plot(*raw.T, "-" if chart.x == "step" else ".", c=colour(number), alpha=0.25, lw=1)
            axes.plot(*smooth.T, "-" if len(smooth) > 1 else ".", c=colour(number), lw=2)
        for prefix, face in (("eval_", colour(number)), ("eval_ema_", "white")):
            x = chart.x if chart.x == "step" else prefix + chart.x
            if held_out := run.curve(prefix + chart.y, x):
                marks = _means(np.array(held_out), POINTS).T
                axes.plot(*marks, "o", c=colour(number), mfc=face, ms=6, zorder=3)
                errors = run.curve(f"{prefix}{chart.y}_error", x)
                if len(errors) == len(held_out) <= POINTS:
                    bars = np.abs(errors)[:, 1]
                    axes.errorbar(marks[0], marks[1], bars, fmt="none", c=colour(number), lw=1)
        if chart.y == "kl" and run.settings.get("kl_target"):
            axes.axhline(run.settings["kl_target"], c=colour(number), ls="--", lw=1)
    if chart.x == "step":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.set_xlabel("step" if chart.x == "step" else "KL", labelpad=2)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Creator": None, "Date": None})
    return picture.getvalue()


def _means(points: np.ndarray, most: int) -> np.ndarray:
    """At most so many points, each the mean of a stretch of steps."""
    return np.array([part.mean(0) for part in np.array_split(points, min(most, len(points)))])
