"""A bar chart of the results in SVG: one panel a workload, whiskers for the spread."""

from collections.abc import Iterator
from html import escape
from statistics import median

from benchmarks.catalog import Workload
from benchmarks.results import LABELS, Results, number

COLOURS = {"perdure": "#0b7a75", "restate": "#9aa5b1", "dbos": "#cbd2d9"}
PANEL_WIDTH, PANEL_HEIGHT, BAR_START, BAR_LENGTH = 440, 112, 70, 290


def _panel(results: Results, workload: Workload) -> Iterator[str]:
    figures = {name: values for name in results.systems if (values := results.of(workload, name))}
    scale = BAR_LENGTH / max(map(max, figures.values()))
    better = "higher" if workload.advantage(2, 1) > 1 else "lower"
    yield f'<text x="12" y="20" font-weight="bold">{workload.name} {escape(workload.title)}</text>'
    yield f'<text x="12" y="36" fill="#616e7c">{workload.unit}, {better} is better</text>'
    for row, (name, values) in enumerate(figures.items()):
        y, middle = 52 + row * 20, median(values)
        low, high = (BAR_START + scale * value for value in (min(values), max(values)))
        yield f'<text x="12" y="{y + 4}">{LABELS[name]}</text>'
        yield (
            f'<rect x="{BAR_START}" y="{y - 7}" width="{scale * middle:.1f}" height="14" '
            f'fill="{COLOURS[name]}"/>'
        )
        yield f'<path d="M{low:.1f} {y}H{high:.1f}" stroke="#1f2933"/>'
        yield f'<text x="{high + 6:.1f}" y="{y + 4}">{number(middle)}</text>'


def chart(results: Results) -> str:
    height = (len(results.workloads) + 1) // 2 * PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * PANEL_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#1f2933">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, workload in enumerate(results.workloads):
        x, y = index % 2 * PANEL_WIDTH, index // 2 * PANEL_HEIGHT
        parts += [f'<g transform="translate({x} {y})">', *_panel(results, workload), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
