"""A small SVG bar chart for the docs."""

from html import escape

_LABELS, _BARS, _VALUES, _ROW = 140, 210, 50, 28  # pixels
_FIRST, _OTHERS = "#1f6feb", "#9aa4b0"


def bar_chart(panels: dict[str, dict[str, float]]) -> str:
    """Panels two abreast, each with its own scale from zero. The first bar of each stands out."""
    panel_width = _LABELS + _BARS + _VALUES
    panel_height = _ROW * (2 + max(map(len, panels.values())))
    width, height = panel_width * min(len(panels), 2), panel_height * ((len(panels) + 1) // 2)
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    for number, (title, bars) in enumerate(panels.items()):
        left, heading = number % 2 * panel_width + _LABELS, number // 2 * panel_height + _ROW
        shapes.append(f'<text x="{left}" y="{heading}" font-weight="bold">{escape(title)}</text>')
        for row, (name, value) in enumerate(bars.items()):
            top, length = heading + _ROW * (row + 0.5), round(_BARS * value / max(bars.values()))
            colour = _OTHERS if row else _FIRST
            shapes += [
                f'<text x="{left - 8}" y="{top + 15}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{left}" y="{top}" width="{length}" height="20" fill="{colour}"/>',
                f'<text x="{left + length + 6}" y="{top + 15}">{value:.0f}</text>',
            ]
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])
