"""Draw docs/speed.svg from the speed-ups in the tables of docs/performance.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PANEL, LABELS, ROW, TOP = 400, 95, 20, 44
COLOURS = {"training": "#c0392b", "inference": "#2e6f9e"}


def speedups() -> dict[str, list[tuple[str, str, float]]]:
    """Return, under each heading, every workload's group, name and speed-up."""
    found: dict[str, list[tuple[str, str, float]]] = {}
    heading, header = "", [""]
    for line in (DOCS / "performance.md").read_text().splitlines():
        cells = [cell.strip(" *") for cell in line.strip("|").split("|")]
        if line.startswith("## "):
            heading = line[3:]
        elif not line.startswith("|"):
            header = [""]
        elif header == [""]:
            header = cells
        elif "speed-up" in header and (cell := cells[header.index("speed-up")]).endswith("x"):
            group = header[0].partition(",")[0].removeprefix("large_")
            found.setdefault(heading, []).append((group, cells[0], float(cell[:-1])))
    return found


def panel(left: int, title: str, rows: list[tuple[str, str, float]]) -> list[str]:
    scale, zero = (PANEL - LABELS - 55) / max(row[2] for row in rows), left + LABELS
    parts = [f'<text x="{left + 8}" y="20" font-weight="bold">{escape(title)}</text>']
    for index, (group, name, ratio) in enumerate(rows):
        y, width = TOP + index * ROW, round(ratio * scale)
        parts += [
            f'<text x="{zero - 6}" y="{y}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{zero}" y="{y - 11}" width="{width}" height="14" fill="{COLOURS[group]}"/>',
            f'<text x="{zero + max(width, round(scale)) + 5}" y="{y}">{ratio:.2f}x</text>',
        ]
    line = f"M{zero + round(scale)} {TOP - 16}v{len(rows) * ROW + 4}"
    return [*parts, f'<path d="{line}" stroke="black" stroke-dasharray="3 3"/>']


def main() -> None:
    panels = speedups()
    width, bottom = PANEL * len(panels), TOP + ROW * max(map(len, panels.values())) + 10
    parts = [part for i, each in enumerate(panels.items()) for part in panel(i * PANEL, *each)]
    keys = " ".join(f'<tspan fill="{colour}">■ {name}</tspan>' for name, colour in COLOURS.items())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 12}"',
        ' font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        *parts,
        f'<text x="8" y="{bottom}">{keys}. Speed-up over the fastest peer; the line is 1x.</text>',
        "</svg>\n",
    ]
    (DOCS / "speed.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
