"""The pack of a table learns from its training rows alone, as the table does."""

import numpy as np

from tests.loader.helpers import make
from tests.tables.helpers import raw
from veles_lite.loader import pack
from veles_lite.loader.stored_run import StoredRun, resuming


def test_a_pack_is_refitted_as_its_table_is_and_a_stored_run_keeps_its_own(file, tmp_path, rng):
    rows = [
        (f"2024-01-{n:02}", rng.random() if n != 3 else "", "ab"[n % 2] if n < 30 else "c", n % 2)
        for n in range(1, 31)
    ]
    pack(path := file(["day,size,town,y", *rows]), folder := tmp_path / "pack")
    table, packed, whole = make(path, validation_ratio=0.2), make(folder, validation_ratio=0.2), make(folder)
    assert table.preprocessing.reader == packed.preprocessing.reader != whole.preprocessing.reader
    np.testing.assert_array_equal(raw(packed), raw(table))
    for earlier in (packed, whole):
        with resuming(StoredRun(earlier.preprocessing.reader, "labels", [0, 6, 24], ["0", "1"])):
            np.testing.assert_array_equal(raw(make(folder, validation_ratio=0.2)), raw(earlier))
