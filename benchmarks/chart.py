"""Draws `docs/speed.svg` from the first and last tables of figures in `docs/performance.md`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

_DOCS = Path(__file__).parent.parent / "docs"
_ROW = re.compile(r"^\| (solve|gradient): ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)x \|", re.MULTILINE)
_COLOURS = {"solve": "#0072B2", "gradient": "#E69F00"}


def main() -> None:
    text = (_DOCS / "performance.md").read_text(encoding="utf-8")
    cpu, *_, gpu = [rows for block in text.split("\n\n") if (rows := _ROW.findall(block))]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "jaxmdp"})
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained", sharex=True)
    for axes, title, rows in zip(panels, ("Two CPU cores", "One H100"), (cpu, gpu), strict=True):
        for task, colour in _COLOURS.items():
            places = [place for place, row in enumerate(rows) if row[0] == task]
            ratios = [float(rows[place][2]) for place in places]
            bars = axes.barh(places, [x - 1 for x in ratios], left=1, color=colour, label=task)
            axes.bar_label(bars, [f"{ratio:g}x" for ratio in ratios], padding=3)
        axes.set_yticks(range(len(rows)), [row[1].split(", ")[0] for row in rows])
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xscale="log", xlim=(0.4, 50), xlabel="Speed over the fastest peer")
        axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    panels[1].legend(frameon=False, loc="lower right")
    figure.savefig(_DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
