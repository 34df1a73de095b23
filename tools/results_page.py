"""Write the tables of docs/results.md, and the README's picture, from results/: python tools/results_page.py"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
#: `<!-- NAME: COLUMN COLUMN ... -->`, and all up to `<!-- end -->`. Rows with none of them are left out.
BLOCK = re.compile(r"(<!-- ([\w-]+): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
BARS = {
    "Original, PyTorch": ("baselines", "reference-eager"),
    "Original, ONNX int8": ("baselines", "reference-int8"),
    "Half the layers (L6), ONNX int8": ("baselines", "smaller-int8-stock"),
    "haltwise, PyTorch": ("median", "torch"),
    "haltwise, ONNX int8": ("median", "int8"),
}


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
    method = f"`{found['command']}`: {found['seconds'] / 60:.0f} minutes on {found['hardware']}."
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{method}\n"


def filled(page):
    return BLOCK.sub(lambda block: block[1] + table(block[2], block[3].split()) + block[4], page)


def draw_headline(path):
    from matplotlib.figure import Figure

    case = result("speed")["banking77"]
    figure = Figure(figsize=(7, 2.1), layout="constrained")
    panel = figure.subplots()
    for label, (part, name) in BARS.items():
        row = case[part][name] if part == "baselines" else case[part]
        prefix = "" if part == "baselines" else f"{name}_"
        bars = panel.barh(label, row[f"{prefix}ms_32"], color="#0b7a53" if prefix else "#9aa7b4")
        panel.bar_label(bars, [f"{row[f'{prefix}ms_32']:.0f} ms, {row[f'{prefix}accuracy']:.1f}%"], padding=4)
    panel.set(xticks=[], xlim=(0, 1.3 * panel.get_xlim()[1]))
    panel.set_title("MiniLM-L12 on Banking77: time for 32 texts, and accuracy", loc="left", size=10)
    panel.invert_yaxis()
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    draw_headline(ROOT / "docs" / "speed.png")
