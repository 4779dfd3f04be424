import json
import os
import pathlib
import pickle
import zipfile

import pytest
import torch
from helpers import FIXTURES, corrupt_file, measure_peak_memory, raises_surgery_error, read_directory_files
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckptsurgeon as cs

ZIP, LEGACY, FLAT = ((FIXTURES / name).read_bytes() for name in ("nested.pth", "legacy.pth", "flat.safetensors"))


def build_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def describe_tensor(start, stop, shape):
    return {"dtype": "U8", "shape": shape, "data_offsets": [start, stop]}


INVALID_FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n<!DOCTYPE html><html>",
    "empty": b"",
    "GGUF": b"GGUF\x03\0\0\0" + bytes(64),
    "ONNX": b"\x08\x07\x12\x07pytorch" + bytes(64),
    "zip directory.*truncated": ZIP[:-100],
    "truncated": LEGACY[:-10],
    "truncated, at": FLAT[:-4],
    "truncated within its header": FLAT[:40],
    "after its last tensor": FLAT + b"x",
    "overlap": build_safetensors({"a": describe_tensor(0, 2, [2]), "b": describe_tensor(1, 3, [2])}, b"abc"),
    "bytes, but its shape .* requires": build_safetensors({"a": describe_tensor(0, 2, [3])}, b"ab"),
    "occurs twice": build_safetensors(b'{"a":1,"a":2}'),
    "tar headers": b"././@PaxHeader".ljust(257, b"\0") + b"ustar".ljust(300, b"\0"),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_open_error_names_cause(cause):
    pathlib.Path("a.pth").write_bytes(INVALID_FILES[cause])
    with raises_surgery_error(f"a.pth.*{cause}"):
        cs.open("a.pth")


@pytest.mark.parametrize(
    "line",
    [
        "inspect",
        "check",
        "match flat.safetensors",
        "snapshot s",
        "copy flat.safetensors -o x.pth",
        "cast bf16 --in-place",
        "average flat.safetensors -o x.pth",
        "apply -e convert -o x.pth",
    ],
)
def test_every_command_reports_lfs_pointer(run, line):
    pathlib.Path("a.pth").write_bytes(INVALID_FILES["Git LFS pointer"])
    pathlib.Path("flat.safetensors").write_bytes(FLAT)
    result = run(f"{line} a.pth", code=1)
    assert result.stdout == ""
    assert result.stderr.splitlines() == [
        "Error: a.pth is a Git LFS pointer, not the checkpoint itself.",
        "Fetch the real file with `git lfs pull`.",
    ]
    assert sorted(os.listdir()) == ["a.pth", "flat.safetensors"]


@given(
    st.sampled_from([ZIP, LEGACY, FLAT]),
    st.lists(st.tuples(st.integers(0, 4000), st.integers(0, 255)), min_size=1, max_size=4),
)
def test_corrupt_file_opens_or_raises_surgery_error(content, corruptions):
    content = bytearray(content)
    for offset, byte in corruptions:
        content[offset % len(content)] = byte
    pathlib.Path("a.pth").write_bytes(content)
    try:
        checkpoint = cs.open("a.pth")
        str(checkpoint.inspect(stats=True))
        checkpoint.save("b.pth", overwrite=True)
    except cs.SurgeryError:
        return
    assert list(cs.open("b.pth")) == list(checkpoint)


def test_check_reports_crc_nan_and_empty_tensors(run):
    torch.save({"w": torch.full((64,), 1.5)}, "good.pth")
    content = pathlib.Path("good.pth").read_bytes()
    pathlib.Path("flipped.pth").write_bytes(content.replace(b"\0\0\xc0\x3f", b"\1\0\xc0\x3f", 1))
    save_file(
        {"a": torch.tensor([1, torch.nan]).bfloat16(), "b": torch.tensor([torch.inf]), "fc.weight": torch.empty(0)},
        "odd.safetensors",
    )
    assert "ok" in run("check good.pth").stdout
    assert "CRC" in run("check flipped.pth", code=1).stdout
    problems = json.loads(run("check odd.safetensors --json", code=1).stdout)["problems"]
    assert problems[:2] == ["1 NaN in a", "1 inf in b"]
    assert "ZeRO-3" in problems[2]


def write_zip(pickled, records=(), compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile("a.pth", "w", compression) as archive:
        for name, content in [("data.pkl", pickled), ("version", b"3"), *records]:
            archive.writestr(f"a/{name}", content)


def build_doubling_tree(leaf):
    for _ in range(60):
        leaf = [leaf, leaf]
    return {"a": leaf}


def write_oversized_header():
    with open("a.pth", "wb") as file:
        file.write((200_000_000).to_bytes(8, "little") + b"{")
        file.truncate(200_000_100)


def write_oversized_record():
    write_zip(pickle.dumps({}, 2), [("data/0", bytes(1000))], zipfile.ZIP_DEFLATED)
    content = pathlib.Path("a.pth").read_bytes()
    pathlib.Path("a.pth").write_bytes(
        content.replace((1000).to_bytes(4, "little"), (4_000_000_000).to_bytes(4, "little"))
    )


OVERSIZED_FILE_WRITERS = {
    "header": write_oversized_header,
    "json values": lambda: pathlib.Path("a.pth").write_bytes(
        build_safetensors(b'{"a":[' + b"[]," * 30_000_000 + b"[]]}")
    ),
    "json nesting": lambda: pathlib.Path("a.pth").write_bytes(build_safetensors(b'{"a":' + b"[" * 500_000)),
    "entries": lambda: write_zip(pickle.dumps(dict.fromkeys(range(1_100_000)), 2)),
    "nesting": lambda: write_zip(b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b"."),
    "objects": lambda: write_zip(b"\x80\x02" + b"}" * 20_000_000 + b"."),
    "opcodes": lambda: write_zip(b"\x80\x02" + b"N" * 50_000_000 + b".", compression=zipfile.ZIP_DEFLATED),
    "shared references": lambda: torch.save(build_doubling_tree(torch.ones(1)), "a.pth"),
    "zero strides": lambda: torch.save({"a": torch.ones(1).expand(1 << 40)}, "a.pth"),
    "deflation": write_oversized_record,
    "tensors": lambda: torch.save(list(torch.zeros(121_000).unbind()), "a.pth"),
}
OPEN_SCRIPT = """
import ckptsurgeon as cs
try:
    cs.open("a.pth")
except cs.SurgeryError as error:
    print(error)
"""


@pytest.mark.parametrize("kind", OVERSIZED_FILE_WRITERS)
def test_limit_error_uses_bounded_memory(kind):
    OVERSIZED_FILE_WRITERS[kind]()
    message, kilobytes = measure_peak_memory(OPEN_SCRIPT)
    assert "exceeds the limit" in message[0]
    assert kilobytes < 300_000


def test_names_from_file_are_escaped_in_output(run):
    name = "a\x1b[2J\n<script>$\\frac$[red]"
    save_file({name: torch.ones(1)}, "a.safetensors", {name + "!": name})
    save_file({name: torch.zeros(1)}, "b.safetensors")
    save_file({"plain": torch.ones(1)}, "c.safetensors")
    for line, code in [
        ("inspect", 0),
        ("diff b.safetensors --plot a.png", 1),
        ("drop nope -o x.pth", 1),
        ("cast bf16 -o x.pth", 0),
    ]:
        output = run(f"{line} a.safetensors", code, color=True).output
        assert "\x1b" not in output
        assert "\n<script>" not in output
        assert "\\x1b" in output
    assert (
        "<script>"
        not in cs.open("a.safetensors")._repr_html_() + cs.diff("a.safetensors", "b.safetensors")._repr_html_()
    )
    run("apply -f - a.safetensors -o d.safetensors", input=run("match a.safetensors c.safetensors").stdout)
    assert list(cs.open("d.safetensors")) == ["plain"]


@pytest.mark.parametrize(
    "line",
    [
        "cast fp16 a.pth -o b.pth",
        "cast fp16 a.pth --in-place",
        "convert a.pth -o b.safetensors",
        "convert a.pth -o b.safetensors --dry-run",
        "convert a.pth -o b/",
        "rename w v a.pth -o b.pth",
        "resize w 999 a.pth -o b.pth",
        "permute w 1,0 a.pth -o b.pth",
        "merge a.pth good.pth -o b.pth",
        "snapshot s a.pth",
        "inspect --stats a.pth",
    ],
)
@pytest.mark.parametrize("width", [2, 3000])
def test_every_reading_command_rejects_wrong_crc(run, line, width):
    for path in ("a.pth", "good.pth"):
        torch.save({"w": torch.full((1000, width), 1.5), "other": torch.ones(2)}, path)
    corrupt_file("a.pth", b"\0\0\xc0\x3f", 4000)
    before = read_directory_files()
    assert "a.pth is corrupt: the CRC of its record data/0 is wrong" in run(line, code=1).stderr
    assert {name: content for name, content in read_directory_files().items() if ".ckptsurgeon." not in name} == before
    run("keep other a.pth -o b.pth")


def test_wrong_crc_is_detected_in_views_load_and_pickle():
    flat = torch.full((10,), 1.5)
    torch.save({"b": flat[4:], "a": flat[:4], "epoch": "seven"}, "a.pth")
    corrupt_file("a.pth", b"\0\0\xc0\x3f")
    with raises_surgery_error("CRC"):
        cs.open("a.pth").cast("fp16").save("b.pth")
    model = torch.nn.ParameterDict({"a": torch.ones(4), "b": torch.ones(6)})
    with raises_surgery_error("CRC", model):
        cs.load(model, "a.pth")
    corrupt_file("a.pth", b"seven")
    with raises_surgery_error("CRC of its record data.pkl"):
        cs.open("a.pth")


def test_file_without_crcs_is_readable():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(2)}, "a.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    assert cs.open("a.pth").cast("fp16")["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("limit", "limit_value", "path"),
    [
        ("MAX_PICKLE_TENSORS", 50, "a.pt"),
        ("MAX_ZIP_RECORDS", 50, "a.pt"),
        ("MAX_PICKLE_OPCODES", 500, "a.pt"),
        ("MAX_JSON_VALUES", 500, "a.safetensors"),
        ("MAX_HEADER_BYTES", 500, "a/"),
        ("MAX_DIMENSIONS", 2, "a.pt"),
        ("MAX_DIMENSIONS", 2, "a.safetensors"),
        ("MAX_ENTRIES", 50, "a.pt"),
    ],
)
def test_save_rejects_output_over_read_limits(monkeypatch, limit, limit_value, path):
    checkpoint = cs.open({f"w{number}": torch.ones(1, 1, 1) for number in range(100)})
    monkeypatch.setattr(f"ckptsurgeon.limits.{limit}", limit_value)
    monkeypatch.setattr("ckptsurgeon.limits.MAX_PICKLE_OBJECTS", 5000)
    with raises_surgery_error(f"would exceed the limit of {limit_value} .*could not be opened again"):
        checkpoint.save(path)
    assert not read_directory_files()


def test_tensor_limit_applies_to_torch_file_and_store(run):
    class LargeState:
        load_state_dict = print

        def state_dict(self):
            return dict(enumerate(torch.zeros(1) for _ in range(121)))

    header = {f"w{n}": {"dtype": "U8", "shape": [1], "data_offsets": [n, n + 1]} for n in range(130_000)}
    text = json.dumps(header).encode()
    pathlib.Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(130_000))
    assert "limit of 120,000 tensors" in run("convert a.safetensors -o a.pt", code=1).stderr
    with pytest.MonkeyPatch.context() as patch, raises_surgery_error("limit of 120 tensors.*also="):
        patch.setattr("ckptsurgeon.limits.MAX_PICKLE_TENSORS", 120)
        cs.SnapshotManager(torch.nn.Linear(1, 1), also=[LargeState()], store="store")
    assert [name for name in read_directory_files() if ".ckptsurgeon." not in name] == ["a.safetensors"]


def test_pick_detects_corruption_in_selected_rows():
    torch.save({"weight": torch.arange(4096.0).view(64, 64)}, "a.pth")
    corrupt_file("a.pth", torch.arange(1024.0, 1032).numpy().tobytes())
    with raises_surgery_error("CRC"):
        cs.open("a.pth").pick("weight", "8..23").save("b.pth")


def test_save_rejects_dash_as_path():
    with raises_surgery_error("Cannot write to '-'"):
        cs.open({"w": torch.ones(1)}).save("-")
