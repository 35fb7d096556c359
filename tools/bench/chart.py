"""Draw the figures of `compare.py --json` as an SVG: two bars for each row, scaled to the peer's rate."""

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

WIDTH, LABELS, LONGEST_BAR = 760, 250, 390
TOP, ROW, BAR = 62, 38, 14
COLOURS = {"peer": "#a9b0b8", "pewter": "#2563a8"}


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, engine: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="{BAR}" fill="{COLOURS[engine]}"/>'


def draw(rows: list[dict[str, Any]]) -> str:
    unit = LONGEST_BAR / max(1, *(row["pewter"] / row["peer"] for row in rows))
    height = TOP + ROW * len(rows) + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
        ' font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(12, 22, f"Tokens per second on {rows[0]['device']}", ' font-size="15" font-weight="bold"'),
    ]
    for x, engine, name in ((LABELS, "peer", "llama.cpp"), (LABELS + 100, "pewter", "Pewter")):
        parts += [bar(x, 34, BAR, engine), text(x + BAR + 5, 45, name)]
    for index, row in enumerate(rows):
        y = TOP + ROW * index
        parts.append(text(LABELS - 8, y + BAR + 4, f"{row['model']}, {row['test']}", ' text-anchor="end"'))
        for top, engine in ((y, "peer"), (y + BAR + 1, "pewter")):
            ratio = row[engine] / row["peer"]
            label = f"{row[engine]:,.0f}" + (f" ({ratio:.2f}x)" if engine == "pewter" else "")
            parts += [
                bar(LABELS, top, unit * ratio, engine),
                text(LABELS + unit * ratio + 5, top + 11, label),
            ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON to read")
    parser.add_argument("chart", type=Path, help="the SVG to write")
    options = parser.parse_args()
    options.chart.write_text(draw(json.loads(options.figures.read_text())["rows"]))


if __name__ == "__main__":
    main()
