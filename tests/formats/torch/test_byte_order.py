import zipfile

import numpy as np
import torch
from helpers import assert_same_tensors

import ckptsurgeon as cs


def test_big_endian_file_is_byte_swapped():
    values = {"f": np.arange(5, dtype="f4"), "i": np.arange(3, dtype="i8"), "c": np.array([1 + 2j], dtype="c8")}
    tensors = {name: torch.from_numpy(array) for name, array in values.items()}
    torch.save(tensors, "little.pth")
    swapped = {f"data/{key}": array.byteswap().tobytes() for key, array in enumerate(values.values())}
    with zipfile.ZipFile("little.pth") as old, zipfile.ZipFile("big.pth", "w") as new:
        for name in old.namelist():
            new.writestr(name, {**swapped, "byteorder": b"big"}.get(name.partition("/")[2], old.read(name)))
    cs.open("big.pth").save("copy.pth")
    for result in (torch.load("big.pth"), cs.open("big.pth"), torch.load("copy.pth")):
        assert_same_tensors(result, tensors)
