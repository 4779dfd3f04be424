import json
import os
import pathlib

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

import ckptsurgeon as cs

FIELDS = '"dtype":"F32","shape":[1],"data_offsets":[0,4]'
NONSTANDARD_HEADERS = {
    "NaN": f'{{"w":{{{FIELDS},"note":NaN}}}}',
    "a lone surrogate": f'{{"__metadata__":{{"note":"\\ud800"}},"w":{{{FIELDS}}}}}',
    "a list for metadata": f'{{"__metadata__":[],"w":{{{FIELDS}}}}}',
}


def write_safetensors(path, header):
    pathlib.Path(path).write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(4))


@pytest.mark.parametrize("header", NONSTANDARD_HEADERS.values(), ids=NONSTANDARD_HEADERS)
def test_check_reports_file_rejected_by_safetensors(header, run):
    write_safetensors("a.safetensors", header)
    with pytest.raises(SafetensorError):
        load_file("a.safetensors")
    assert "the safetensors library cannot load a.safetensors" in run("check a.safetensors", code=1).output


def test_check_opens_each_shard_with_safetensors():
    cs.open({"v": torch.zeros(1), "w": torch.zeros(1)}).save("directory/", shard_size=4)
    assert cs.open("directory").check().ok
    shard = json.loads(pathlib.Path("directory/model.safetensors.index.json").read_text())["weight_map"]["w"]
    write_safetensors(f"directory/{shard}", NONSTANDARD_HEADERS["NaN"])
    [problem] = cs.open("directory").check().problems
    assert shard in problem


def test_check_ignores_file_replaced_after_open():
    write_safetensors("a.safetensors", f'{{"w":{{{FIELDS}}}}}')
    opened = cs.open("a.safetensors")
    write_safetensors("b.safetensors", NONSTANDARD_HEADERS["NaN"])
    os.replace("b.safetensors", "a.safetensors")
    assert opened.check().ok
