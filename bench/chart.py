#!/usr/bin/env python3
"""Draw the JSON of compare.py as an SVG chart: gloam and llama.cpp as shares of the limit.

chart.py h100.json --title "One H100" -o docs/h100.svg
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

Tests = dict[str, dict[str, float]]

COLORS = {"gloam": "#5b4bc4", "llama.cpp": "#e08a2e", "limit": "#e6e6ec"}
MARGIN, LABELS, TRACK, LIMITS = 16, 92, 260, 70
PANEL = LABELS + TRACK + LIMITS
HEADER, ROW, BAR = 92, 38, 14


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def draw_test(x: float, y: float, name: str, figures: dict[str, float]) -> Iterator[str]:
    yield text(x - 8, y + BAR + 4, name, 'text-anchor="end"')
    yield box(x, y, TRACK, 2 * BAR, COLORS["limit"])
    yield text(x + TRACK + 6, y + BAR + 4, number(figures["limit"]), 'fill="#666"')
    for top, engine in ((y, "gloam"), (y + BAR, "llama.cpp")):
        if engine not in figures:
            continue
        width = TRACK * min(figures[engine] / figures["limit"], 1)
        yield box(x, top, width, BAR, COLORS[engine])
        inside = width > TRACK - 50
        style = 'font-size="11"' + (' text-anchor="end" fill="#fff"' if inside else "")
        yield text(x + width + (-4 if inside else 4), top + BAR - 3, number(figures[engine]), style)


def draw(results: dict[str, Tests], title: str) -> Iterator[str]:
    width = 2 * MARGIN + PANEL * len(results)
    height = HEADER + ROW * max(map(len, results.values())) + MARGIN
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="sans-serif" font-size="12" fill="#222">'
    )
    yield box(0, 0, width, height, "#fff")
    yield text(MARGIN, 26, f"{title}: tokens per second", 'font-size="16" font-weight="bold"')
    for i, (name, color) in enumerate(COLORS.items()):
        yield box(MARGIN + 100 * i, 39, 12, 12, color)
        yield text(MARGIN + 100 * i + 17, 49, "roofline limit" if name == "limit" else name)
    for column, (model, tests) in enumerate(results.items()):
        x = MARGIN + PANEL * column + LABELS
        yield text(x, HEADER - 12, model, 'font-weight="bold"')
        for row, (name, figures) in enumerate(tests.items()):
            yield from draw_test(x, HEADER + ROW * row, name, figures)
    yield "</svg>\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--title", required=True, help="the machine")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    try:
        results = {
            model: timed
            for model, tests in json.loads(args.results.read_text()).items()
            if (timed := {name: row for name, row in tests.items() if "limit" in row})
        }
        if not results:
            parser.exit(1, f"{args.results} has no results of gloam, which measures the limit\n")
        args.output.write_text("\n".join(draw(results, args.title)), encoding="utf-8")
    except (OSError, json.JSONDecodeError) as error:
        parser.exit(1, f"chart.py: {error}\n")


if __name__ == "__main__":
    main()
