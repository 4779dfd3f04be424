"""A new format needs one module and one row in the table. Every call and command then supports it."""

import io

import numpy as np
import pytest
from helpers import build_net, raises_surgery_error, read_directory_files, save_torchscript

import ckptsurgeon as cs
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.formats import table
from ckptsurgeon.formats.format import Format, build_single_file_writer
from ckptsurgeon.storage.writer import Output
from ckptsurgeon.tensors.dtypes import DTYPES_BY_NAME
from ckptsurgeon.tensors.lazy import StoredTensor


@pytest.fixture
def npy_format(monkeypatch):
    def read_npy(location):
        header = io.BytesIO(location.first_bytes)
        np.lib.format.read_magic(header)
        shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        data = StoredTensor(DTYPES_BY_NAME[dtype.name], shape, location.file, header.tell())
        return Index({"array": TensorEntry(data)}, location.address, "npy")

    def plan_npy(index):
        data = index.tensors["array"].data
        header = io.BytesIO()
        fields = {"descr": data.dtype.numpy.str, "fortran_order": False, "shape": data.shape}
        np.lib.format.write_array_header_1_0(header, fields)
        return Output(header.tell() + data.nbytes, [(header.tell(), data)], lambda _: [(0, header.getvalue())])

    npy_row = Format(
        "npy",
        lambda location: location.first_bytes.startswith(b"\x93NUMPY"),
        read_npy,
        build_single_file_writer(plan_npy),
        [".npy"],
    )
    monkeypatch.setattr(table, "FORMATS", [*table.FORMATS, npy_row])


def test_commands_support_registered_format(npy_format, run):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save("a.npy", values)
    assert "a.npy: npy, 1 tensor" in run("inspect a.npy").output
    run("cast fp16 a.npy --in-place")
    run("convert a.npy -o b.safetensors")
    run("permute array 1,0 b.safetensors -o c.npy")
    assert np.load("a.npy").dtype == np.float16
    assert np.array_equal(np.load("c.npy"), values.T)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_save_rejects_directory_of_other_format(name, tmp_path):
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / name).touch()
    with raises_surgery_error("is a DCP folder"):
        cs.open(build_net()).save("dcp/", overwrite=True)


def test_torchscript_in_directory_rejects_in_place_edit(tmp_path):
    (tmp_path / "directory").mkdir()
    save_torchscript(build_net(), "directory/pytorch_model.bin")
    before = read_directory_files("directory")
    with raises_surgery_error("TorchScript archive, whose code would be lost"):
        cs.open("directory").cast("fp16").save("directory", overwrite=True)
    assert read_directory_files("directory") == before
