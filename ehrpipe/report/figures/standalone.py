"""Figures as SVG files of their own, for a manuscript or a notebook.

Word and drawing programs ignore much of CSS, so every style here is an attribute.
"""

import textwrap
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from markupsafe import Markup

from ehrpipe.facts import AttritionStep, Size
from ehrpipe.report.figures.svg import Figure, element, picture
from ehrpipe.report.formatting import counted, visible

_INK, _QUIET = "#1b2430", "#566170"
_COLOURS = {"first": "#2563a8", "second": "#c2600a", "third": "#1c8573", "fourth": "#7b4fa6"}
_DASHES = {"second": "6 3", "third": "2 2", "guide": "4 3"}
_STYLES = {
    "start": {"text-anchor": "start"},
    "end": {"text-anchor": "end"},
    "grid": {"stroke": "#e6e9ee"},
    "axis": {"stroke": _QUIET},
    "heading": {"font-weight": "bold"},
    "box": {"fill": "white", "stroke": _QUIET},
}
_LETTER, _LINE, _MARGIN = 6.2, 16, 10  # pixels; a letter's width is a generous mean
_BOX, _GAP = 250, 40  # the width of a box of the flow diagram, and between its two columns


def _attributes(tag: str, classes: Sequence[str]) -> dict[str, str]:
    colour = next((_COLOURS[name] for name in classes if name in _COLOURS), _INK)
    found = {"fill": colour} | ({"fill-opacity": "0.15"} if tag == "polygon" else {})
    if "line" in classes:
        width = "1" if {"thin", "guide"} & set(classes) else "2"
        found = {"fill": "none", "stroke": colour, "stroke-width": width}
        if dashes := [_DASHES[name] for name in classes if name in _DASHES]:
            found["stroke-dasharray"] = dashes[0]
    for name in classes:
        found |= _STYLES.get(name, {})
    return found


def _document(parts: Sequence[Markup], width: int, height: int, label: str) -> str:
    moved = element("g", Markup().join(parts), transform=f"translate({_MARGIN} {_MARGIN})")
    width, height = width + 2 * _MARGIN, height + 2 * _MARGIN
    paper = Markup('<rect width="100%" height="100%" fill="white"/>')
    root = ElementTree.fromstring(visible(picture([paper, moved], width, height, label, "")))
    for node in root.iter():
        if classes := node.attrib.pop("class", "").split():
            node.attrib |= _attributes(node.tag, classes)
    root.attrib |= {
        "xmlns": "http://www.w3.org/2000/svg",
        "width": str(width),
        "height": str(height),
        "font-family": "Arial, Helvetica, sans-serif",
        "font-size": "11.5",
        "text-anchor": "middle",
        "fill": _INK,
    }
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _wrapped(text: str, width: float) -> list[str]:
    return textwrap.wrap(text, int(width / _LETTER))


def standalone(figure: Figure) -> str:
    """With its title and legend. The caption is left to the manuscript."""
    width, height = figure.width, figure.height
    parts, x, y = [], 0.0, 0
    for line in _wrapped(figure.title, width * 0.9):
        y += _LINE
        parts.append(element("text", line, x=0, y=y - 4, style="start heading"))
    for style, name in figure.legend:
        length = 40 + _LETTER * len(name)
        if not x or x + length > width:
            x, y = 0, y + _LINE
        key = element("line", x1=x, x2=x + 22, y1=y - 6, y2=y - 6, style=f"line {style}")
        if "dots" in style:
            key = element("circle", cx=x + 16, cy=y - 6, r=3.5, style=style)
        parts.append(key)
        for number, line in enumerate(_wrapped(name, width - 27)):
            y += _LINE if number else 0
            parts.append(element("text", line, x=x + 27, y=y - 2, style="start"))
        x += length
    plot = element("g", Markup().join(figure.parts), transform=f"translate(0 {y})")
    return _document([*parts, plot], width, height + y, f"{figure.title}. {figure.caption}")


def _size(subjects: int, landmarks: int) -> str:
    return f"{counted(subjects, 'subjects')}, {counted(landmarks, 'landmarks')}"


def flow_diagram(steps: Sequence[AttritionStep], branches: Mapping[str, Size]) -> str:
    """A column of those who are left. Beside each arrow are those whom the next rule removes."""
    parts: list[Markup] = []

    def box(x: float, y: float, width: float, title: str, size: Sequence[str]) -> float:
        """Gives its lower edge."""
        lines = [(line, "heading") for line in _wrapped(title, (width - 16) * 0.9)]
        lines += [(line, "") for line in size]
        height = _LINE * len(lines) + 10
        parts.append(element("rect", x=x, y=y, width=width, height=height, style="box"))
        for number, (line, style) in enumerate(lines, 1):
            parts.append(element("text", line, x=x + width / 2, y=y + _LINE * number, style=style))
        return y + height

    def line(x1: float, y1: float, x2: float, y2: float) -> None:
        parts.append(element("line", x1=x1, y1=y1, x2=x2, y2=y2, style="axis"))

    def arrow(x: float, top: float, bottom: float) -> None:
        line(x, top, x, bottom)
        parts.append(element("path", d=f"M{x - 4} {bottom - 7}h8l-4 7z", fill=_QUIET))

    y, middle, width = 0.0, _BOX / 2, 2 * _BOX + _GAP
    for number, step in enumerate(steps):
        top, removed = y, (step["subjects_removed"], step["landmarks_removed"])
        if number and any(removed):
            y = box(_BOX + _GAP, top, _BOX, "Left out", [_size(*removed)])
            line(middle, (top + y) / 2, _BOX + _GAP, (top + y) / 2)
        elif number:
            y += 20
        if number:
            arrow(middle, top, y)
        rule = step["rule"][:1].upper() + step["rule"][1:]
        y = box(0, y, _BOX, rule, [_size(step["subjects"], step["landmarks"])])
    if branches:
        fork, each = y + 14, (width + 12) / len(branches)
        centres = [each * (number + 0.5) - 6 for number in range(len(branches))]
        line(middle, y, middle, fork)
        line(min(middle, *centres), fork, max(middle, *centres), fork)
        for centre, (name, size) in zip(centres, branches.items(), strict=True):
            arrow(centre, fork, fork + 20)
            counts = _size(size["subjects"], size["landmarks"]).split(", ")
            y = box(centre - each / 2 + 6, fork + 20, each - 12, name, counts)
    return _document(parts, width, round(y), "Cohort flow")
