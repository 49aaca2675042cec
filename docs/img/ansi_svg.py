"""Draws a captured terminal screen as SVG.

Lines, blocks and braille dots become shapes, so that they join up whatever font the reader has.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape
from itertools import groupby

WIDTH, HEIGHT, MARGIN = 9, 20, 14
BACKGROUND, FOREGROUND = "#14171f", "#d5dae3"
PALETTE = (
    "#14171f", "#f0717c", "#8fd17f", "#e8c26e", "#5f96f0", "#c38ae8", "#56c8d8", "#d5dae3",
    "#4f586b", "#ff9a8a", "#aee6a0", "#f5d896", "#8fb8ff", "#dcb0f7", "#9fe6ee", "#ffffff",
)  # fmt: skip
FONTS = "ui-monospace,SFMono-Regular,Menlo,'DejaVu Sans Mono','Liberation Mono',monospace"
# The arms of each line-drawing character: left, right, up, down.
ARMS = {
    "─": "lr", "━": "lr", "│": "ud", "┃": "ud", "├": "rud", "┤": "lud",
    "└": "ru", "╰": "ru", "╯": "lu", "╭": "rd", "╮": "ld",
}  # fmt: skip
SHADES = {"░": 0.3, "▒": 0.55, "▓": 0.8}
# The column and row of each bit of a braille character.
DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Style:
    colour: str = FOREGROUND
    bold: bool = False
    dim: bool = False
    underline: bool = False
    reverse: bool = False


@dataclass(frozen=True)
class Cell:
    x: int
    y: int
    character: str
    style: Style


def restyle(style: Style, parameters: str) -> Style:
    codes = iter(int(code or 0) for code in parameters.split(";"))
    for code in codes:
        if code == 0:
            style = Style()
        elif code in (1, 2, 22):
            bold, dim = style.bold or code == 1, style.dim or code == 2
            style = replace(style, bold=bold and code != 22, dim=dim and code != 22)
        elif code in (4, 24):
            style = replace(style, underline=code == 4)
        elif code in (7, 27):
            style = replace(style, reverse=code == 7)
        elif code == 38 and next(codes) == 5:
            style = replace(style, colour=PALETTE[next(codes)])
        elif code == 39:
            style = replace(style, colour=FOREGROUND)
        elif 30 <= code <= 37 or 90 <= code <= 97:
            style = replace(style, colour=PALETTE[code % 10 + 8 * (code >= 90)])
    return style


def cells(screen: str) -> Iterator[Cell]:
    style = Style()
    for y, line in enumerate(screen.splitlines()):
        x = 0
        for parameters, character in re.findall(r"\x1b\[([\d;]*)m|(.)", line):
            if character:
                yield Cell(x, y, character, style)
                x += 2 if unicodedata.east_asian_width(character) in "WF" else 1
            else:
                style = restyle(style, parameters)


def boxes(character: str) -> list[Box]:
    """The rectangles that make up a character, within its cell; none for text."""
    code = ord(character)
    if character in ARMS:
        pen = 3 if character in "━┃" else 1
        x, y = (WIDTH - pen) / 2, (HEIGHT - pen + 1) / 2
        arms: dict[str, Box] = {
            "l": (0, y, x + pen, pen),
            "r": (x, y, WIDTH - x, pen),
            "u": (x, 0, pen, y + pen),
            "d": (x, y, pen, HEIGHT - y),
        }
        return [arms[arm] for arm in ARMS[character]]
    # Blocks stop short of the next line, as they do in most terminals.
    full = HEIGHT - 4
    if 0x2581 <= code <= 0x2587:
        height = full * (code - 0x2580) / 8
        return [(0, 2 + full - height, WIDTH, height)]
    if 0x2588 <= code <= 0x258F:
        return [(0, 2, WIDTH * (0x2590 - code) / 8, full)]
    if character in SHADES:
        return [(0, 2, WIDTH, full)]
    if 0x2800 < code <= 0x28FF:
        dots = [dot for bit, dot in enumerate(DOTS) if code >> bit & 1]
        return [(1 + column * WIDTH / 2, 1 + row * HEIGHT / 4, 2.5, 2.5) for column, row in dots]
    return []


def paint(colour: str, opacity: float) -> str:
    return f'fill="{colour}"' + (f' opacity="{opacity:.2g}"' if opacity < 1 else "")


def shapes(screen: list[Cell]) -> Iterator[str]:
    paths: dict[str, list[Box]] = defaultdict(list)
    for cell in screen:
        style = cell.style
        opacity = SHADES.get(cell.character, 1) * (0.55 if style.dim else 1)
        layers = [
            (paint(BACKGROUND if style.reverse else style.colour, opacity), boxes(cell.character))
        ]
        if style.reverse:
            layers.insert(0, (paint(style.colour, 0.99 * opacity), [(0, 0, WIDTH, HEIGHT)]))
        for fill, parts in layers:
            for dx, dy, width, height in parts:
                x, y, path = cell.x * WIDTH + dx, cell.y * HEIGHT + dy, paths[fill]
                # A box that continues the last one lengthens it, which keeps the file small.
                while (
                    path
                    and path[-1][1::2] == (y, height)
                    and path[-1][0] <= x <= path[-1][0] + path[-1][2]
                ):
                    start = path.pop()[0]
                    x, width = start, x + width - start
                path.append((x, y, width, height))
    for fill, path in sorted(paths.items(), key=lambda entry: BACKGROUND in entry[0]):
        outline = "".join(f"M{x:g} {y:g}h{w:g}v{h:g}h{-w:g}z" for x, y, w, h in path)
        yield f'<path {fill} d="{outline}"/>'


def words(screen: list[Cell]) -> Iterator[str]:
    def word(cell: Cell) -> tuple[int, Style, int] | None:
        if cell.character == " " or boxes(cell.character):
            return None
        # Other characters may come from a font of another width, so each is placed alone.
        return cell.y, cell.style, -1 if cell.character.isascii() else cell.x

    for key, group in groupby(screen, word):
        if key is None:
            continue
        run, style = list(group), key[1]
        look = paint(BACKGROUND if style.reverse else style.colour, 0.6 if style.dim else 1)
        look += ' font-weight="700"' * style.bold + ' text-decoration="underline"' * style.underline
        text = escape("".join(cell.character for cell in run))
        yield f'<text x="{run[0].x * WIDTH}" y="{run[0].y * HEIGHT + 15}" {look}>{text}</text>'


def render(screen: str, columns: int, rows: int) -> str:
    """`screen` is text with SGR codes, as `tmux capture-pane -e` prints it."""
    width, height = columns * WIDTH + 2 * MARGIN, rows * HEIGHT + 2 * MARGIN
    drawn = list(cells(screen))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"',
        f'  viewBox="0 0 {width} {height}">',
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>',
        f'<g transform="translate({MARGIN} {MARGIN})" font-family="{FONTS}" font-size="15">',
        *shapes(drawn),
        *words(drawn),
        "</g></svg>\n",
    ]
    return "\n".join(lines)
