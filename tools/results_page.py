"""Write the tables of docs/papers/results.md, and the README's picture, from results/.

python tools/results_page.py
"""

import json
import re
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "papers" / "results.md"
#: `<!-- NAME: COLUMN COLUMN ... -->`, and all up to `<!-- end -->`. Rows with none of them are left out.
BLOCK = re.compile(r"(<!-- ([\w-]+): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
HEADLINE = {
    "ag-news": "News topics\nDistilBERT",
    "banking77": "Bank intents\nMiniLM",
    "sst2": "Film reviews\nDistilBERT",
    "ner": "Entities\nBERT",
    "reranker": "Reranking\nMiniLM",
    "flowers": "Flowers\nDINOv2",
    "imagenette": "Imagenette\nResNet-50",
}
COLOURS = {"Original, in torch": "#c5ccd3", "Best certified alternative": "#7d8b99", "haltwise": "#0b7a53"}


def result(name):
    return json.loads((ROOT / "results" / f"{name}.json").read_text())


def number(value):
    if isinstance(value, int):
        return str(value)
    return f"{value:.2f}" if value == 0 or abs(value) >= 0.02 else f"{value:.1e}"


def cell(ours, published, column):
    parts = [number(ours[column])] if column in ours else []
    spread = ours.get(f"{column}_std")
    if spread is not None:
        parts.append(f"± {number(spread)}")
    if column in published:
        parts.append(f"*({number(published[column])})*")
    return " ".join(parts)


def table(name, columns):
    found = result(name)
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for row in dict.fromkeys(row.removesuffix(" (published)") for row in found["table"]):
        ours = found["table"].get(row, {})
        published = found["table"].get(f"{row} (published)", {})
        if (ours | published).keys() & columns:
            lines.append([f"`{row}`", *(cell(ours, published, column) for column in columns)])
    minutes = found["seconds"] / 60
    method = f"`{found['command']}`: {minutes:.0f} minutes on {found['hardware']}, at commit {found['commit']}."
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{method}\n"


def filled(page):
    return BLOCK.sub(lambda block: block[1] + table(block[2], block[3].split()) + block[4], page)


def headline_speeds(case):
    """At batch 32, as multiples of the original's, in the order of `COLOURS`."""
    seeds = case["seeds"].values()
    ours = median(row["over_eager_32"] for row in seeds)
    return 1, median(row["over_eager_32"] / row["over_static_32"] for row in seeds), ours


def draw_headline(path):
    from matplotlib.figure import Figure

    speeds = [headline_speeds(result("speed")[name]) for name in HEADLINE]
    figure = Figure(figsize=(7, 5), layout="constrained")
    panel = figure.subplots()
    for place, (label, colour) in enumerate(COLOURS.items()):
        rows = [4 * case + place for case in range(len(speeds))]
        bars = panel.barh(rows, [each[place] for each in speeds], color=colour, label=label)
        panel.bar_label(bars, fmt="%.1fx", padding=4)
    panel.set(xticks=[], xlim=(0, 1.1 * panel.get_xlim()[1]))
    panel.set_yticks(range(1, 4 * len(speeds), 4), HEADLINE.values())
    panel.set_title("Speed on two cores, at batch 32", loc="left", size=10)
    panel.legend(frameon=False, loc="lower right")
    panel.invert_yaxis()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    draw_headline(ROOT / "docs" / "speed.png")
