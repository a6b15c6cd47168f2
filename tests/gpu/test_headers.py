"""All kernel files begin with the form of comment that docs/devices.rst describes."""

import re
from pathlib import Path

import pytest

from tests.gpu.programs import KERNEL_FILES

SECTION = "Reading a kernel"
POINTER = f'See "{SECTION}" in docs/devices.rst for the words and the macros.'


def test_the_manual_has_the_section_that_the_headers_point_to():
    assert f"\n{SECTION}\n---" in (Path(__file__).parents[2] / "docs" / "devices.rst").read_text()


@pytest.mark.parametrize("file", KERNEL_FILES)
def test_a_header_has_its_labels_in_order_and_ends_with_the_pointer(file):
    header, _, code = KERNEL_FILES[file].partition("*/")
    assert header.startswith("/* ") and header.rstrip().endswith(POINTER)
    labels = re.findall(r"(?m)^ \* ([A-Z]\w+):", header)
    assert labels == [label for label in ("Layout", "Split", "Speed") if label in labels]
    if re.search(r"(?m)^(__kernel |HOT_KERNEL\()", code):
        assert labels[:2] == ["Layout", "Split"]
