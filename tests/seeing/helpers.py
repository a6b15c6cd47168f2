"""Helpers that parse an HTML page into a tree of elements, and that show it in headless Chromium."""

import os
import re
import subprocess
from html.parser import HTMLParser

from tests.support import needs_program

_VOID = {"img", "meta", "br"}


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.content = tag, dict(attributes), []

    @property
    def text(self):
        return "".join(part if isinstance(part, str) else part.text for part in self.content)

    def all(self, *tags):
        found = []
        for child in (part for part in self.content if isinstance(part, Element)):
            if not tags or child.tag in tags:
                found.append(child)
            found += child.all(*tags)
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


def chromium_flags(folder):
    """Return the flags for a headless browser that makes no network requests of its own."""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync"
    if os.geteuid() == 0:  # Chromium refuses to start its sandbox as root.
        flags += " no-sandbox"
    return [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'browser'}"]


def chromium(folder, *words):
    """Run the browser with these arguments, and return what it prints."""
    command = [needs_program("chromium"), *chromium_flags(folder), *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


_MEASURE = """<script>document.title = [document.documentElement, ...document.querySelectorAll("body *")]
.filter(e => e.scrollWidth > e.clientWidth && (!e.parentElement || getComputedStyle(e).overflowX == "auto"))
.map(e => (e.closest("[id]") || e).id || "page").join(" ")</script>"""


def sideways_overflow(page):
    """The ids of the parts that scroll sideways in a window of 1,200 pixels."""
    text = re.sub(r'<meta http-equiv="Content-Security-Policy".*?>', "", page.read_text(encoding="utf-8"))
    (copy := page.resolve().with_name("measured.html")).write_text(text + _MEASURE, encoding="utf-8")
    shown = chromium(copy.parent, "--window-size=1200,900", "--dump-dom", copy.as_uri())
    return re.search("<title>(.*?)</title>", shown)[1].split()
