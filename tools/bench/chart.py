"""Draws the step times that `compare.py --json` wrote as an SVG bar chart."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from cases import CONTENDERS, TITLES
from programs import write_results
from results import Comparison, from_json

WIDTH, LABEL_WIDTH, LONGEST_BAR = 640, 120, 350
ROW, BAR, GAP = 18, 12, 12
FOOTNOTE_COLUMNS = 105
# The background is the page's, which an image cannot know. This grey has a contrast above 4 on white and
# on GitHub's dark theme.
INK = "#757d87"
BEST_FILL, OWN_FILL, PEER_FILL = "#2f81f7", "#6f9fd8", "#949ca6"
OURS = ("auto", "replayed", "plugin", "graph", "legacy")  # The first that a case has stands out.


def add_text(svg: ElementTree.Element, x: float, y: int, text: str, **style: str) -> None:
    attributes = {name.replace("_", "-"): value for name, value in style.items()}
    element = ElementTree.SubElement(svg, "text", attributes, x=f"{x:.0f}", y=str(y))
    # XML has no way to write a control character.
    element.text = "".join(letter if letter.isprintable() else " " for letter in text)
    element.tail = "\n"


def title(comparison: Comparison) -> str:
    case = comparison.case
    return f"{TITLES.get(case.model, case.model)}, {case.dtype}, batch {case.batch}, {case.image_size} px"


def add_bar(svg: ElementTree.Element, y: int, label: str, length: float, figures: str, fill: str) -> None:
    weight = "bold" if fill == BEST_FILL else "normal"
    add_text(svg, LABEL_WIDTH - 8, y, label, text_anchor="end", font_weight=weight)
    box = {"x": LABEL_WIDTH, "y": y - BAR + 2, "width": round(length, 1), "height": BAR}
    ElementTree.SubElement(svg, "rect", {name: str(value) for name, value in box.items()}, fill=fill)
    add_text(svg, LABEL_WIDTH + length + 6, y, figures, font_weight=weight)


def draw(comparisons: Sequence[Comparison]) -> str:
    """Each needs twinfuse and a peer. Bars show speed over the fastest peer's, on one scale for all."""
    svg = ElementTree.Element(
        "svg", {"font-family": "sans-serif", "font-size": "12"}, xmlns="http://www.w3.org/2000/svg", fill=INK
    )
    heading = "Speed of a training step, relative to the fastest peer (longer is faster)"
    ElementTree.SubElement(svg, "title").text = heading
    add_text(svg, 0, ROW, heading, font_size="14", font_weight="bold")
    unit = LONGEST_BAR / max(ratio for each in comparisons for ratio in each.ratios().values())
    y = ROW
    # Where fuse() meets torch.compile alone, one bar says it all.
    brief = [each for each in comparisons if each.ratios().keys() == {"replayed", "compile"}]
    for each in comparisons:
        if each in brief:
            continue
        y += GAP + ROW
        add_text(svg, 0, y, title(each), font_weight="bold")
        best = next(contender for contender in OURS if contender in each.measurements)
        for contender, ratio in sorted(each.ratios().items(), key=lambda item: -item[1]):
            y += ROW
            fill = BEST_FILL if contender == best else OWN_FILL if contender in OURS else PEER_FILL
            figures = f"{ratio:.2f}x, {each.measurements[contender].ms_per_step:.2f} ms"
            add_bar(svg, y, CONTENDERS[contender], ratio * unit, figures, fill)
    if brief:
        y += GAP + 2 * ROW
        add_text(svg, 0, y - ROW, "Through fuse(), replayed", font_weight="bold")
        add_bar(svg, y, CONTENDERS["compile"], unit, "1.00x", PEER_FILL)
    for each in brief:
        y += ROW
        ratio = each.ratios()["replayed"]
        figures = f"{ratio:.2f}x, {each.case.dtype}, batch {each.case.batch}"
        add_bar(svg, y, TITLES.get(each.case.model, each.case.model), ratio * unit, figures, BEST_FILL)
    y += GAP
    devices = (each.measurements[contender].device for each in comparisons for contender in each.ratios())
    for device in dict.fromkeys(devices):
        for line in textwrap.wrap(device, FOOTNOTE_COLUMNS):
            y += BAR + 2
            add_text(svg, 0, y, line, font_size="10")
    svg.attrib.update(width=str(WIDTH), height=str(y + GAP), viewBox=f"0 0 {WIDTH} {y + GAP}", role="img")
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "results", nargs="+", type=Path, help="of a case that several files compare, the last is drawn"
    )
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the SVG to write")
    options = parser.parse_args(arguments)
    # Whole comparisons replace each other, so that no ratio spans two runs.
    drawn: dict[str, Comparison] = {}
    for file in options.results:
        try:
            comparisons = from_json(file.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            parser.error(f"'{file}' cannot be read: {error}.")
        drawn |= {each.name: each for each in comparisons if each.ratios().keys() & set(OURS)}
    if not drawn:
        parser.error("No case in the results has both twinfuse and a peer.")
    return 0 if write_results(options.out, draw(list(drawn.values()))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
