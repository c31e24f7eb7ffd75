"""Draws the speed-ups that `python -m bench` measured as an SVG bar chart, with their ranges."""

from collections.abc import Mapping, Sequence
from html import escape
from statistics import median

WIDTH, LEFT, RIGHT, TOP, ROW = 820, 150, 250, 44, 32


def draw(results: Mapping[str, tuple[str, Sequence[float]]]) -> str:
    """Returns the SVG text. `results` maps a workload to its fastest peer and the speed-ups."""
    unit = (WIDTH - LEFT - RIGHT) / max(1, *(max(ratios) for _, ratios in results.values()))
    bottom = TOP + ROW * len(results)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 28}" '
        'font-family="sans-serif" font-size="14" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the fastest peer</text>',
    ]
    for row, (name, (peer, ratios)) in enumerate(results.items()):
        y = TOP + row * ROW
        low, high = (LEFT + unit * ratio for ratio in (min(ratios), max(ratios)))
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{unit * median(ratios):.1f}" height="22" '
            'fill="#7fb2e5"/>',
            f'<path d="M{low:.1f} {y + 6}v10m0 -5H{high:.1f}m0 -5v10" stroke="#222" fill="none"/>',
            f'<text x="{max(high, LEFT + unit) + 8:.1f}" y="{y + 16}">'
            f"{median(ratios):.2f}, against {escape(peer)}</text>",
        ]
    parts += [
        f'<path d="M{LEFT + unit:.1f} {TOP - 6}V{bottom}" stroke="#555" stroke-dasharray="4"/>',
        f'<text x="{LEFT + unit:.1f}" y="{bottom + 16}" text-anchor="middle">equal</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
