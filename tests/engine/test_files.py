"""Replacing files atomically, importing optional packages, and hints for misspelt names."""

import pytest

from veles_lite.error import MissingExtraError
from veles_lite.support.extras import import_extra
from veles_lite.support.files import replacing
from veles_lite.support.spelling import nearest_hint


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "folder" / "file"
    with replacing(path) as temporary:
        temporary.write_text("old")
    with pytest.raises(OSError, match="disk full"), replacing(path) as temporary:
        temporary.write_text("ne")
        raise OSError("disk full")
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(MissingExtraError, match=r'Export needs the \'onnx\' extra.*pip install ".+\[onnx\]"'):
        import_extra("not_installed_anywhere", "onnx", "Export")


def test_hints():
    assert nearest_hint("conv_rlu", ["conv_relu", "softmax"]) == "Did you mean 'conv_relu'?"
    assert nearest_hint("zzz", ["b", "a"]) == "Valid names: a, b."
    assert nearest_hint("zzz", map(str, range(100))).endswith(", ...")
