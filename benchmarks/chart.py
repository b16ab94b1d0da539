"""The figures of steps.py as a bar chart. It needs the `chart` extra."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
from measure import Figures

COLOURS = {"default": "#c9ced6", "tuned": "#8a94a3", "compiled": "#56606e", "hydratune": "#0b6fd0"}


def draw(figures: Mapping[str, Mapping[str, Figures]], path: Path) -> None:
    """A panel for each workload, and a bar for each side that ran."""
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fixed"}
    rows = -(-len(figures) // 2)
    picture = plt.figure(figsize=(8, 0.4 + 1.6 * rows), layout="constrained")
    picture.supxlabel("Real tokens a second", size="medium")
    for number, (workload, sides) in enumerate(figures.items(), 1):
        panel, names = picture.add_subplot(rows, 2, number), [name for name in COLOURS if name in sides]
        bars = panel.barh(
            [name if name == "hydratune" else f"Trainer, {name}" for name in names],
            [sides[name]["tokens_per_s"] for name in names],
            color=[COLOURS[name] for name in names],
        )
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(workload, loc="left", weight="bold", size="medium")
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.set_xticks([])
        panel.margins(x=0.15)
        panel.invert_yaxis()
    picture.savefig(path, metadata={"Date": None})
