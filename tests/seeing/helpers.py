"""Outside programs, and a plain reading of a page."""

import os
import shutil
from html.parser import HTMLParser

import pytest

_VOID = {"img", "meta", "br"}


def program(name, package):
    """The path of a program. Without it a test is skipped, but for CI, where it fails."""
    if path := shutil.which(name):
        return path
    advice = f"{name} is missing: sudo apt install {package}"
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.content = tag, dict(attributes), []

    @property
    def text(self):
        return "".join(part if isinstance(part, str) else part.text for part in self.content)

    def all(self, *tags):
        found = []
        for child in (part for part in self.content if isinstance(part, Element)):
            found += [child] * (not tags or child.tag in tags) + child.all(*tags)
        return found

    def __getitem__(self, identifier):
        """The element with this id, or None."""
        return next((each for each in self.all() if each.attributes.get("id") == identifier), None)

    def rows(self):
        return [[cell.text for cell in row.all("th", "td")] for row in self.all("tr")]


class _Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document", [])]

    def handle_starttag(self, tag, attributes):
        self.open[-1].content.append(element := Element(tag, attributes))
        if tag not in _VOID:
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].content.append(data)


def parse(text):
    (reader := _Reader()).feed(text)
    (document,) = reader.open
    return document


def page_in(folder):
    return parse((folder / "report.html").read_text(encoding="utf-8"))
