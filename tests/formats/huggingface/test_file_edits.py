"""Edits that add, replace or remove one of a directory's files."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import read_directory_files

import ckptsurgeon as cs


@pytest.mark.parametrize("output_directory", ["input", "earlier", "new"])
def test_file_edits_apply_to_output_directory(output_directory):
    for directory in ("input", "earlier"):
        cs.open({"weight": torch.ones(2)}).save(f"{directory}/")
        Path(directory, "vocab.txt").write_text("old")
        Path(directory, "marker.json").write_text("{}")
    index = cs.open("input")._index
    directory_info = index.directory.with_file("vocab.txt", b"new").with_file("vae/notes.txt", b"added")
    directory_info = directory_info.without_files(["marker.json"])

    report = cs.Checkpoint(replace(index, directory=directory_info)).save(f"{output_directory}/", overwrite=True)

    files = read_directory_files(output_directory)
    assert files.keys() == {"model.safetensors", "vocab.txt", "vae/notes.txt"}
    assert files["vocab.txt"] == b"new"
    assert "removed by the edits: marker.json" in report.notes
