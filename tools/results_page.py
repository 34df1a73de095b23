"""Write the figures of docs/speed.md, docs/papers/results.md and the README from results/.

python tools/results_page.py
"""

import json
import re
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs/papers/results.md", ROOT / "docs/speed.md", ROOT / "README.md"]
#: `<!-- NAME: COLUMN COLUMN ... -->`, and all up to `<!-- end -->`. Rows with none of them are left out.
#: `<!-- speed: table -->`, `avx2`, `limits` and `headline` have layouts of their own.
BLOCK = re.compile(r"(<!-- ([\w-]+): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
#: For each case of benchmarks/speed.py: its title, its model, and what its tolerance is a share of.
CASES = {
    "ag-news": ("News topics", "DistilBERT", "accuracy"),
    "banking77": ("Bank intents", "MiniLM-L12", "accuracy"),
    "sst2-few": ("Few film reviews", "DistilBERT", "answers"),
    "sst2": ("All film reviews", "DistilBERT", "answers"),
    "treebank": ("SST-2", "DistilBERT", "answers"),
    "treebank-labels": ("SST-2, labels to calibrate", "DistilBERT", "accuracy"),
    "ner": ("Entities", "BERT-base", "F1"),
    "zero-shot": ("Zero-shot topics", "NLI MiniLM", "answers"),
    "reranker": ("Reranking", "MiniLM-L6", "nDCG@10"),
    "reranker-unlabelled": ("Reranking, no labels", "MiniLM-L6", "nDCG@10 by its own scores"),
    "flowers": ("Flowers", "DINOv2-small", "accuracy"),
    "imagenette": ("Imagenette", "ResNet-50", "answers"),
}
RATIOS = {
    "over_eager_1": "Over torch, batch 1",
    "over_eager_32": "Over torch, batch 32",
    "over_static_1": "Over static, batch 1",
    "over_static_32": "Over static, batch 32",
}
FIGURES = (*RATIOS, "test_loss")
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


def markdown(lines, caption):
    head, *rows = lines
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *rows)) + f"\n{caption}\n"


def table(name, columns):
    found = result(name)
    lines = [["", *columns]]
    for row in dict.fromkeys(row.removesuffix(" (published)") for row in found["table"]):
        ours = found["table"].get(row, {})
        published = found["table"].get(f"{row} (published)", {})
        if (ours | published).keys() & columns:
            lines.append([f"`{row}`", *(cell(ours, published, column) for column in columns)])
    minutes = found["seconds"] / 60
    method = f"`{found['command']}`: {minutes:.0f} minutes on {found['hardware']}, at commit {found['commit']}."
    return markdown(lines, method)


def filled(page):
    def content(name, columns):
        layouts = {"table": speed_table, "avx2": lambda: speed_table("speed-avx2")}
        layouts |= {"limits": limits_table, "headline": headline}
        return layouts[columns]() if name == "speed" else table(name, columns.split())

    return BLOCK.sub(lambda block: block[1] + content(block[2], block[3]) + block[4], page)


def speed_cases(key="{}", record="speed"):
    """List the cases of a `record` whose keys fit that pattern, each with the median of its figures over its seeds."""
    found = result(record)
    cases = []
    for name, (title, model, measure) in CASES.items():
        own = (case for each, case in found.items() if re.fullmatch(key.format(name), each))
        for case in sorted(own, key=lambda case: case["time_limit"]):
            seeds = case["seeds"].values()
            figures = {each: median(seed[each] for seed in seeds) for each in FIGURES}
            cases.append(case | figures | {"title": title, "model": model, "measure": measure})
    return cases


def ratio(value):
    return f"{value:.{0 if value >= 9.95 else 2 if value < 1.995 else 1}f}x"


def span(cases, keys, form=ratio):
    values = [case[key] for case in cases for key in keys]
    return " to ".join(dict.fromkeys([form(min(values)), form(max(values))]))


def spread(case, key, form=ratio):
    """The median of a figure, and then its range over the seeds if they differ."""
    middle, ends = form(case[key]), span(case["seeds"].values(), [key], form)
    return middle if ends == middle else f"{middle} ({ends})"


def speed_table(record="speed"):
    return _compared(speed_cases(record=record), "Model", lambda case: case["model"])


def limits_table():
    return _compared(speed_cases("{} in .+ minutes"), "Minutes", lambda case: f"{case['time_limit']:g}")


def _compared(cases, heading, second_cell):
    lines = [["Case", heading, "Tolerance", "Points lost on test data", *RATIOS.values()]]
    for case in cases:
        unit = "%" if case["measure"] == "answers" else " points"
        tolerance = f"{100 * case['tolerance']:g}{unit} of {case['measure']}".replace("1 points", "1 point")
        lost = spread(case, "test_loss", lambda loss: f"{100 * loss:.2f}")
        gains = (spread(case, key) if "static" in key else ratio(case[key]) for key in RATIOS)
        lines.append([case["title"], second_cell(case), tolerance, lost, *gains])
    [hardware] = {case["hardware"] for case in cases}  # One table is from one machine.
    fits = [fit for case in cases for fit in case["seeds"].values()]
    minutes = span(fits, ["fit_seconds"], lambda seconds: f"{seconds / 60:.1f}")
    memory = span(fits, ["fit_peak_mb"], lambda peak: f"{peak / 1024:.1f}")
    return markdown(lines, f"Measured on {hardware}. The fits took {minutes} minutes, and {memory} GB at their peak.")


def headline():
    cases = speed_cases()
    over_torch, over_static = (span(cases, [f"over_{rival}_1", f"over_{rival}_32"]) for rival in ("eager", "static"))
    behind = [case["title"].lower() for case in cases if min(case["over_static_1"], case["over_static_32"]) < 1]
    losses = (
        f"That alternative wins at one batch size or both in {len(behind)} of them ({', '.join(behind)}).\n"
        if behind
        else ""
    )
    return (
        f"With the default options, on two CPU cores, `predict` is **{over_torch} as fast as the original in torch** "
        f"in {len(cases)} cases, at batch 1 and 32.\nAgainst the best alternative that passes the same certificate, "
        f"among int8, OpenVINO, fewer layers and a smaller model, it is **{over_static}**.\n{losses}"
    )


def draw_headline(path):
    from matplotlib.figure import Figure

    cases = speed_cases()
    speeds = [(1, each["over_eager_32"] / each["over_static_32"], each["over_eager_32"]) for each in cases]
    figure = Figure(figsize=(7, 5.5), layout="constrained")
    panel = figure.subplots()
    for place, (label, colour) in enumerate(COLOURS.items()):
        rows = [4 * case + place for case in range(len(speeds))]
        bars = panel.barh(rows, [each[place] for each in speeds], color=colour, label=label)
        panel.bar_label(bars, fmt="%.1fx", padding=4)
    panel.set(xticks=[], xlim=(0, 1.1 * panel.get_xlim()[1]))
    panel.set_yticks(range(1, 4 * len(speeds), 4), [f"{each['title']}\n{each['model']}" for each in cases])
    panel.set_title("Speed on two cores, at batch 32", loc="left", size=10)
    panel.legend(frameon=False, loc="lower right")
    panel.invert_yaxis()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_headline(ROOT / "docs" / "speed.png")
