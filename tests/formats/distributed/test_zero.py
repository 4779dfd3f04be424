"""DeepSpeed's ZeRO directories, with the output of its own converter as the oracle."""

import os
import pathlib
import runpy
import shutil

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import FIXTURES, assert_same_tensors, corrupt_file, raises_surgery_error, read_directory_files
from safetensors.torch import load_file

import ckptsurgeon as cs
from ckptsurgeon.formats.zip.reader import ZipRecord

RUNS = ["stage1-3ranks", "stage2-4ranks", "stage3-3ranks"]
Net = runpy.run_path(str(FIXTURES / "make_zero.py"))["Net"]


def copy_fixture(run_name):
    shutil.copytree(FIXTURES / "zero" / run_name, "run")
    return pathlib.Path("run/global_step1")


def load_expected_tensors(run_name):
    expected = load_file(FIXTURES / f"zero/{run_name}.expected.safetensors")
    if "stage1" in run_name:  # in stage 1, the converter omits the frozen layer
        torch.manual_seed(0)
        expected |= Net().frozen.state_dict(prefix="frozen.")
    return expected


@pytest.mark.parametrize("name", ["z2bf16", "z3fp32"])
def test_corpus_directories_match_converter(corpus, name):
    assert_same_tensors(cs.open(corpus / "zero" / name), load_file(corpus / f"zero/{name}.expected.safetensors"))


@pytest.mark.parametrize("subdirectory", ["", "global_step1"])
@pytest.mark.parametrize("name", RUNS)
def test_weights_match_deepspeed_converter(name, subdirectory, run):
    directory = FIXTURES / "zero" / name / subdirectory
    expected = load_expected_tensors(name)
    assert "not its optimizer" in run(f"convert {directory} -o a.safetensors").stdout
    assert_same_tensors(load_file("a.safetensors"), expected)
    assert cs.open(directory).check().ok
    assert cs.open(directory).keep("is:buffer").keys() == {"shift", "count"}

    run(f"convert {directory} -o a.pth")
    state = torch.load("a.pth")
    assert list(state) == list(Net().state_dict())
    assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
    model = Net()
    cs.load(model, directory)
    assert_same_tensors(
        model.state_dict(), {key: t.float() if t.is_floating_point() else t for key, t in expected.items()}
    )


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize(("name", "kind"), [(RUNS[0], "optim"), (RUNS[2], "optim"), (RUNS[2], "model")])
def test_error_names_missing_rank(name, kind, rank):
    next(copy_fixture(name).glob(f"*rank_{rank}_mp*{kind}*")).unlink()
    with raises_surgery_error(f"missing the file of rank {rank}\\."):
        cs.open("run")


@pytest.mark.parametrize(
    ("extra_file", "message"),
    [
        ("zero_pp_rank_3_mp_rank_00_optim_states.pt", "saved by 3 ranks, but also contains"),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", "two runs"),
        ("mp_rank_01_model_states.pt", "do not record how each tensor was split"),
        ("layer_01-model_states.pt", "pipeline or expert"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "pipeline or expert"),
    ],
)
def test_open_rejects_conflicting_files(extra_file, message):
    step = copy_fixture(RUNS[0])
    shutil.copy(step / "zero_pp_rank_0_mp_rank_00_optim_states.pt", step / extra_file)
    with raises_surgery_error(message):
        cs.open("run")


@pytest.mark.parametrize("name", RUNS)
def test_open_rejects_master_weights_of_wrong_size(name):
    file = next(copy_fixture(name).glob("*rank_1_mp*optim*"))
    cs.open(file).resize("re:fp32.*groups.0", 1).save(file, overwrite=True, optimizer="keep")
    with raises_surgery_error("master values where the shapes"):
        cs.open("run")


def test_save_rejects_corrupt_master_weights():
    file = next(copy_fixture(RUNS[2]).glob("*rank_1_mp*optim*"))
    corrupt_file(file, cs.open(file)["optimizer_state_dict.fp32_flat_groups.0"].numpy().tobytes())
    with raises_surgery_error("CRC"):
        cs.open("run").save("a.safetensors")


def test_padded_master_weights_are_read_once(monkeypatch):
    checkpoint = cs.open(FIXTURES / "zero" / RUNS[2]).keep("{gain,embed,mix}")
    sizes = []
    read_into = ZipRecord.read_into

    def record_read(record, out, offset):
        sizes.append(out.size)
        read_into(record, out, offset)

    monkeypatch.setattr(ZipRecord, "read_into", record_read)
    checkpoint.save("a.safetensors")
    assert 0 < sum(sizes) <= 3 * 4 * sum(-(-tensor.numel() // 3) for tensor in load_file("a.safetensors").values())


def test_latest_file_selects_step():
    shutil.copytree(FIXTURES / "zero" / RUNS[2] / "global_step1", copy_fixture(RUNS[1]).with_name("global_step2"))
    pathlib.Path("run/latest").write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
    assert_same_tensors(cs.open("run"), load_expected_tensors(RUNS[1]))
    os.unlink("run/latest")
    assert_same_tensors(
        cs.open(capture_error_message(cs.open, "run").rpartition("such as ")[2]), load_expected_tensors(RUNS[2])
    )


def test_trainer_directory_converts_without_gathered_weights(run):
    copy_fixture(RUNS[2])
    for name in ("config.json", "tokenizer.json", "trainer_state.json", "zero_to_fp32.py"):
        pathlib.Path("run", name).write_text("{}")
    before = read_directory_files("run")
    assert "can be read but not written" in run("cast bf16 run --in-place", code=1).stderr
    run("convert run -o out/")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert read_directory_files("run") == before
    run("cast bf16 run/global_step1 -o run/ --overwrite --keep-config --optimizer keep")
    assert cs.open("run")["gain"].dtype is torch.bfloat16  # what from_pretrained would load


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.00.pth", "consolidated.01.pth"],
        ["mp_rank_00/model_optim_rng.pt", "mp_rank_01/model_optim_rng.pt"],
        ["model_rank0.pt", "model_rank1.pt"],
    ],
)
def test_open_rejects_unlabelled_shards(names):
    for name in names:
        cs.open({"w": torch.ones(2, 2)}).save(f"a/{name}")
    with raises_surgery_error("do not record how each tensor was split"):
        cs.open("a")
    assert list(cs.open(f"a/{names[0]}")) == ["w"]
