"""A format that one file outside the package defines works in every command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.server import serving

FORMAT = """
import dataclasses
import numpy as np
from veles_lite.loader import Batch, Dataset, Format, Options, option

@dataclasses.dataclass
class FastaOptions(Options):
    letters: str = option("ACGT", "the letters of the alphabet")

@dataclasses.dataclass(frozen=True)
class Fasta(Format):
    NAME, TITLE, SUFFIXES = "fasta", "FASTA files", (".fasta",)
    letters: str

    @classmethod
    def open(cls, source):
        reader = cls(source.options(FastaOptions).letters)
        files = source.take(filter(cls.claims, source.files))
        batches = list(reader.read(files, None))
        labels = [file.stem for file, batch in zip(files, batches) for _ in batch.names]
        source.findings.add_fact(f"Counts the letters {reader.letters}.")
        return Dataset(np.concatenate([batch.samples for batch in batches]), labels, reader)

    def read(self, files, reading):
        for file in files:
            records = [text.split() for text in file.read_bytes().decode().split(">")[1:]]
            shares = [[dna.count(letter) / len(dna) for letter in self.letters] for _, dna in records]
            yield Batch([name for name, _ in records], np.array(shares))
"""
NEW = ">first\nGCGCGCGGCCAGCG\n>second\nATATTTAATGATAT\n"


@pytest.fixture
def genes(cli, own_formats, rng):
    cli("new", "mine")
    workflow = Path("mine.py")
    workflow.write_text(
        workflow.read_text().replace('"reading": {', '"reading": {"letters": "GCA",') + FORMAT
    )
    Path("genes").mkdir()
    for name, chances in (("rich", [0.1, 0.4, 0.4, 0.1]), ("poor", [0.4, 0.1, 0.1, 0.4])):
        strands = ("".join(rng.choice(list("ACGT"), 40, p=chances)) for _ in range(30))
        Path("genes", f"{name}.fasta").write_text("".join(f">{n}\n{x}\n" for n, x in enumerate(strands)))
    Path("new.fasta").write_text(NEW)


def test_inspect_and_pack_take_it_with_its_options(cli, genes):
    told = cli("inspect", "genes", "--letters", "AT", "--workflow", "mine.py").out
    assert "Counts the letters AT." in told and "A sample has 2 values" in told
    assert cli("pack", "genes", "packed", "--workflow", "mine.py").code == 0
    assert "in 2 classes" in cli("inspect", "packed", "--workflow", "mine.py").out
    Path("genes/notes.csv").write_text("gene,kind\n1,a\n")
    refusal = cli("inspect", "genes", "--workflow", "mine.py").refusal()
    assert "no place beside its FASTA files: notes.csv" in refusal and "--ignore-file" in refusal


def test_it_trains_reports_predicts_and_serves(cli, genes):
    results = cli("mine.py", "--data", "genes", "-a", "numpy", "--epochs", 15, "--out", "run").results
    assert "Counts the letters GCA." in results["data"]["facts"]
    assert "Counts the letters GCA." in Path("run/report.html").read_text()
    assert (
        cli("predict", "run", "new.fasta", "--workflow", "mine.py", "-a", "numpy", "-o", "out.json").code == 0
    )
    records = json.loads(Path("out.json").read_text())
    assert [(record["input"], record["class"]) for record in records] == [
        ("first", "rich"),
        ("second", "poor"),
    ]
    with serving(Path("run").resolve(), "--workflow", Path("mine.py").resolve(), "-a", "numpy") as server:
        served = server.ask("/predict", NEW.encode()).json["predictions"]
    assert np.allclose([x["probability"] for x in served], [x["probability"] for x in records], atol=1e-6)
    command = [sys.executable, "-m", "veles_lite", "predict", "run", "new.fasta", "-a", "numpy"]
    unaware = subprocess.run(command, capture_output=True, text=True)
    assert unaware.returncode == 2 and "'fasta', which is unknown" in unaware.stderr
    assert "--workflow" in unaware.stderr
