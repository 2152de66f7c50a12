"""Renders the performance page's plot: each job's speedup over its peer, on a log scale."""

import math
import statistics
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

LEFT_MARGIN_PX = 440
DOUBLING_WIDTH_PX = 64
ROW_HEIGHT_PX = 24
TICKS = [0.5, 1, 2, 4, 8, 16, 32]


@dataclass
class Comparison:
    """The times of one comparison, one per round: the peer's in `theirs` and BPB's in `ours`.

    The field names are the keys of the saved JSON results.
    """

    job: str
    name: str
    peer: str
    unit: str
    theirs: list[float]
    ours: list[float]

    @property
    def ratios(self) -> list[float]:
        return [
            peer_time / bpb_time for peer_time, bpb_time in zip(self.theirs, self.ours, strict=True)
        ]


def compute_x(ratio: float) -> int:
    """Return the x coordinate of the speedup `ratio`, in pixels."""
    return round(LEFT_MARGIN_PX + DOUBLING_WIDTH_PX * math.log2(max(ratio, TICKS[0]) / TICKS[0]))


def render_plot(comparisons: list[Comparison]) -> str:
    """Return an SVG with a bar for each comparison's median speedup, and a line for its range."""
    width = compute_x(TICKS[-1]) + 60
    height = ROW_HEIGHT_PX * (len(comparisons) + 2)
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.set("style", "font: 12px sans-serif; background: white")

    def add_element(tag: str, text: str = "", **properties: object) -> None:
        attributes = {name.replace("_", "-"): str(value) for name, value in properties.items()}
        SubElement(svg, tag, attributes).text = text

    for tick in TICKS:
        x = compute_x(tick)
        color = "black" if tick == 1 else "#ddd"
        add_element("line", x1=x, x2=x, y1=8, y2=height - ROW_HEIGHT_PX, stroke=color)
        add_element("text", f"{tick}x", x=x, y=height - 8, text_anchor="middle")
    for index, comparison in enumerate(comparisons, 1):
        y = ROW_HEIGHT_PX * index
        median = statistics.median(comparison.ratios)
        low = compute_x(min(comparison.ratios))
        high = compute_x(max(comparison.ratios))
        color = "#3b75af" if median >= 1 else "#c0392b"
        add_element(
            "text",
            f"{comparison.name}, against {comparison.peer}",
            x=LEFT_MARGIN_PX - 8,
            y=y + 4,
            text_anchor="end",
        )
        add_element(
            "line", x1=compute_x(1), x2=compute_x(median), y1=y, y2=y, stroke=color, stroke_width=14
        )
        add_element("line", x1=low, x2=high, y1=y, y2=y, stroke="black", stroke_width=2)
        add_element("text", f"{median:.1f}x", x=max(high, compute_x(1)) + 6, y=y + 4)
    return tostring(svg, "unicode") + "\n"
