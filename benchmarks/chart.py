"""A bar for each workload's ratio, on a logarithmic axis."""

from html import escape
from math import log2

LEFT, PER_DOUBLING, ROW, TOP = 170, 85, 22, 46


def render_svg(ratios: dict[str, float]) -> str:
    bottom = TOP + ROW * len(ratios)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="18" font-weight="bold">Speed against the fastest other script</text>',
    ]
    for step in range(6):
        x = LEFT + step * PER_DOUBLING
        parts.append(f'<path d="M{x} {TOP - 4}V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{TOP - 9}" text-anchor="middle">{2**step}x</text>')
    for index, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y, width = TOP + index * ROW, max(round(log2(ratio) * PER_DOUBLING), 0)
        parts.append(f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>')
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{width}" height="17" fill="#2b6cb0"/>')
        parts.append(f'<text x="{LEFT + width + 5}" y="{y + 13}">{ratio:.1f}x</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{bottom + 8}" '
        'font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
