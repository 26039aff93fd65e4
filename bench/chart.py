"""Redraws docs/performance.png from the Zen 3 table of formats in docs/performance.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
_SPEED_UP = r" ([\d.]+) \S \|"
_BATCH = rf"{_SPEED_UP * 2} \d+% \|"  # in place, packed, and the share of the limit
_ROW = re.compile(rf"^\| `(\w+)` \|{_BATCH * 2}$", re.MULTILINE)


def main() -> None:
    table = np.array(_ROW.findall((DOCS / "performance.md").read_text("utf-8")))
    formats, speed_ups = table[:, 0], table[:, 1:].astype(float)
    positions = np.arange(len(formats))

    figure = Figure(figsize=(9, 8), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        for side, (layout, colour) in enumerate([("in place", "#9ecae1"), ("packed", "#2171b5")]):
            values = speed_ups[:, 2 * index + side]
            bars = axes.barh(positions + 0.4 * side - 0.2, values, 0.4, label=layout, color=colour)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=1, linestyle="--", label="ggml")
        axes.set_yticks(positions, formats)
        axes.set(title=("1 vector", "128 vectors")[index], ylim=(len(formats) - 0.4, -0.6))
        axes.set_xlabel("speed-up over the faster of ggml's layouts")
        axes.margins(x=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(DOCS / "performance.png", dpi=100)


if __name__ == "__main__":
    main()
