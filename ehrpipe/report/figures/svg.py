"""A plot with two linear axes, drawn as SVG. The page's style sheet gives the colours."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from markupsafe import Markup, escape

Point = tuple[float, float]
Tick = tuple[float, str]

MOST_TICKS = 10
_RIGHT, _TOP, _BOTTOM = 26, 26, 40
_ROW_HEIGHT = 22


def element(tag: str, content: str = "", **attributes: str | float) -> Markup:
    """Escapes all but `Markup`. `style` names a class, as the page forbids inline styles."""
    opening = tag
    for key, value in attributes.items():
        name = "class" if key == "style" else key.replace("_", "-")
        opening += f' {name}="{escape(value) if isinstance(value, str) else round(value, 1)}"'
    return Markup(f"<{opening}>{escape(content)}</{tag}>")


def picture(parts: Iterable[Markup], width: int, height: int, label: str, style: str) -> Markup:
    box = f"0 0 {width} {height}"
    content = Markup().join(parts)
    return element("svg", content, viewBox=box, role="img", aria_label=label, style=style)


def round_levels(low: float, high: float, least_step: float = 0) -> list[float]:
    """About five round numbers, evenly spaced, that enclose `low` and `high`."""
    rough = max((high - low) / 5, least_step) or abs(high) / 10 or 1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [round(i * step, 12) for i in range(first, max(math.ceil(high / step), first + 1) + 1)]


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    parts: Sequence[Markup]
    width: int
    height: int
    legend: Sequence[tuple[str, str]]  # style and name
    rows: Sequence[dict[str, str | float]]  # what is drawn, as a table

    @property
    def svg(self) -> Markup:
        return picture(self.parts, self.width, self.height, f"{self.title}. {self.caption}", "plot")


@dataclass
class Plot:
    x_range: Point
    y_ticks: Sequence[Tick]  # the first and the last bound the axis
    width: int = 460
    height: int = 230
    left: int = 58  # the room for the labels of y
    parts: list[Markup] = field(default_factory=list)
    # Of each point that is drawn: its style, its kind, x and y.
    drawn: list[tuple[str, str, float | str, float]] = field(default_factory=list)

    def _x(self, value: float) -> float:
        low, high = self.x_range
        return self.left + (value - low) / (high - low) * (self.width - self.left - _RIGHT)

    def _y(self, value: float) -> float:
        low, high = self.y_ticks[0][0], self.y_ticks[-1][0]
        return self._floor - (value - low) / (high - low) * (self._floor - _TOP)

    @property
    def _floor(self) -> int:
        return self.height - _BOTTOM

    def bar(self, left: float, right: float, value: float, tip: str, style: str) -> None:
        x, width = self._x(left), self._x(right) - self._x(left)
        height = max(self._floor - self._y(value), 1.5)  # one in a million must still be seen
        box = {"x": x + 0.5, "y": self._floor - height, "width": width - 1, "height": height}
        self.parts.append(element("rect", element("title", tip), style=style, **box))
        self.drawn.append((style, "bar", tip.partition(":")[0], value))

    def line(self, points: Sequence[Point], style: str) -> None:
        self.drawn += [(style, "line", *point) for point in points]
        self.parts.append(element("polyline", points=self._path(points), style=f"line {style}"))

    def band(self, low: Sequence[Point], high: Sequence[Point], style: str) -> None:
        for kind, points in (("band, low", low), ("band, high", high)):
            self.drawn += [(style, kind, *point) for point in points]
        top = self.y_ticks[-1][0]
        path = self._path((x, min(y, top)) for x, y in (*low, *reversed(high)))
        self.parts.append(element("polygon", points=path, style=style))

    def _path(self, points: Iterable[Point]) -> str:
        return " ".join(f"{self._x(x):.1f},{self._y(y):.1f}" for x, y in points)

    def dot(self, point: Point, tip: str, style: str) -> None:
        self.drawn.append((style, "point", *point))
        x, y = self._x(point[0]), self._y(point[1])
        self.parts.append(element("circle", element("title", tip), cx=x, cy=y, r=3.5, style=style))

    def marker(self, value: float, label: str) -> None:
        x = self._x(value)
        side, offset = ("end", -5) if x > self.width / 2 else ("start", 5)
        self.parts += [
            element("line", x1=x, x2=x, y1=_TOP - 20, y2=self._floor, style="line guide"),
            element("text", label, x=x + offset, y=_TOP - 10, style=side),
        ]

    def figure(
        self,
        title: str,
        caption: str,
        x_ticks: Iterable[Tick],
        axes: tuple[str, str],
        legend: Sequence[tuple[str, str]] = (),
        at_risk: Sequence[Tick] = (),
    ) -> Figure:
        """`axes` are the titles of x and y. `at_risk` is a row of numbers beneath the axis."""
        right, floor, frame = self.width - _RIGHT, self._floor, []
        for value, text in self.y_ticks:
            y = self._y(value)
            frame.append(element("line", x1=self.left, x2=right, y1=y, y2=y, style="grid"))
            frame.append(element("text", text, x=self.left - 6, y=y + 4, style="end"))
        for value, text in x_ticks:
            x = self._x(value)
            frame.append(element("line", x1=x, x2=x, y1=floor, y2=floor + 4, style="axis"))
            frame.append(element("text", text, x=x, y=floor + 17))
        middle = (_TOP + floor) / 2
        frame += [
            element("line", x1=self.left, x2=right, y1=floor, y2=floor, style="axis"),
            element("text", axes[0], x=(self.left + right) / 2, y=floor + 35),
            element("text", axes[1], transform=f"translate(11 {middle}) rotate(-90)"),
        ]
        if at_risk:
            y = self.height + _ROW_HEIGHT - 4
            frame.append(element("text", "Landmarks at risk", x=0, y=y - 16, style="start strong"))
            frame += [element("text", n, x=self._x(day), y=y, style="strong") for day, n in at_risk]
        height = self.height + _ROW_HEIGHT * bool(at_risk)
        names = {style.split()[0]: name for style, name in legend}
        rows = [
            {"series": names.get(style.split()[0], ""), "drawn_as": kind, axes[0]: x, axes[1]: y}
            for style, kind, x, y in dict.fromkeys(self.drawn)
            if style != "guide"
        ]
        rows += [{"drawn_as": "at risk", axes[0]: x, "Landmarks at risk": n} for x, n in at_risk]
        return Figure(title, caption, [*frame, *self.parts], self.width, height, legend, rows)
