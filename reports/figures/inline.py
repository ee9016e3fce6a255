"""A drawing as an element of the page: without its title and legend, and with what the page's script needs."""

import json
import re
from xml.etree import ElementTree

from reports.figures.drawing import FILE_ONLY, TITLE, WIDTH, Drawing

_NAMESPACE = re.compile(r"^\{.*\}")
_FONT_FAMILY = re.compile(r"font-family:[^;]*;?|(?<=px) '[^;]*")
_LONG_DECIMALS = re.compile(r"(?<=\.\d\d)\d+")
_SPACES = re.compile(r"\s+")


def inline_svg(drawing: Drawing) -> str:
    root = ElementTree.fromstring(drawing.svg)
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.get("id") != FILE_ONLY and not child.tag.endswith("}style")]
    for element in root.iter():
        _simplify(element, drawing)
    root.attrib = {
        "viewBox": f"4 {TITLE} {WIDTH - 4} {drawing.plot_height}",
        "role": "img",
        "aria-label": drawing.chart.title,
        "data-tips": json.dumps(drawing.tips, separators=(",", ":"), ensure_ascii=False),
    }
    return ElementTree.tostring(root, encoding="unicode")


def _simplify(element: ElementTree.Element, drawing: Drawing) -> None:
    element.tag, element.tail = _NAMESPACE.sub("", element.tag), None
    attributes = element.attrib = {_NAMESPACE.sub("", name): value for name, value in element.attrib.items()}
    if element.tag == "text":
        attributes["style"] = _FONT_FAMILY.sub("", attributes.get("style", ""))
        return
    element.text = None
    # Every figure has groups of the same ids, and one page may hold an id only once.
    if element.tag == "g" and (keys := drawing.keys.get(attributes.pop("id", ""))):
        attributes["data-keys"] = " ".join(keys)
    for name in attributes.keys() & {"d", "x", "y"}:
        attributes[name] = _SPACES.sub(" ", _LONG_DECIMALS.sub("", attributes[name]))
