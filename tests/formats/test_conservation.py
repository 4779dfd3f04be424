"""Each file of an input is in the output or listed in the report, or the save raises."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from advice_parsing import capture_error_message, parse_options
from helpers import FIXTURES, assert_same_tensors, build_net, raises_surgery_error, read_directory_files, train_model
from safetensors.torch import save_file

import ckptsurgeon as cs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

DESCRIPTIVE_FILES = ["config.json", "tokenizer.model", "README.md", "LICENSE"]
LOSSY_OUTPUTS = [("output.safetensors", None), ("output.pth", None), ("output", "dcp")]
STATE_WRITERS = {
    "scheduler.pt": lambda path: torch.save({"last_epoch": 3}, path),
    "sampler_position": lambda path: Path(path).write_bytes(pickle.dumps({"offset": 7})),
    "statistics.dat": lambda path: torch.save({"mean": torch.ones(11)}, path),
    "legacy.dat": lambda path: torch.save(torch.ones(11), path, _use_new_zipfile_serialization=False),
    "projector.tensors": lambda path: save_file({"projection": torch.ones(11)}, path),
    "replay_buffer.npz": lambda path: np.savez(path, rewards=np.ones(11)),
}


@pytest.fixture
def model():
    """A model that is saved in the directory `input` as it would be published."""
    model = build_net()
    cs.open(model).save("input/")
    for name in DESCRIPTIVE_FILES:
        Path("input", name).write_text("{}")
    torch.save({"learning_rate": 0.1}, "input/training_args.bin")
    return model


def create_optimizer_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    return optimizer.state_dict()


@pytest.mark.parametrize(("path", "output_format"), LOSSY_OUTPUTS)
def test_published_directory_converts_and_lists_omitted_files(model, path, output_format):
    report = cs.open("input").save(path, format=output_format)
    assert_same_tensors(cs.open(path), model.state_dict())
    assert all(name in report.text() for name in [*DESCRIPTIVE_FILES, "training_args.bin"])


@pytest.mark.parametrize(("path", "output_format"), LOSSY_OUTPUTS)
@pytest.mark.parametrize("file_name", STATE_WRITERS)
def test_state_file_is_omitted_only_with_advised_option(model, file_name, path, output_format):
    STATE_WRITERS[file_name](f"input/{file_name}")
    checkpoint = cs.open("input")
    message = capture_error_message(checkpoint.save, path, format=output_format)
    assert file_name in message
    assert not Path(path).exists()

    report = checkpoint.save(path, format=output_format, **parse_options(message))
    assert file_name in report.text()
    assert_same_tensors(cs.open(path), model.state_dict())


def test_advised_directory_output_retains_state_files(model):
    for file_name, write_file in STATE_WRITERS.items():
        write_file(f"input/{file_name}")
    assert "end the output's path with a /" in capture_error_message(cs.open("input").save, "output.pth")
    cs.open("input").save("output/")
    assert read_directory_files("output") == read_directory_files("input")


@pytest.mark.parametrize("path", ["output.pth", "output/"])
def test_dcp_directory_retains_state_files_in_advised_format(path):
    dcp.save({"weight": torch.ones(3)}, checkpoint_id="input")
    torch.save(torch.get_rng_state(), "input/generator.pt")
    assert 'format="dcp"' in capture_error_message(cs.open("input").save, path)
    cs.open("input").save("copy", format="dcp")
    assert Path("copy/generator.pt").exists()


@pytest.mark.parametrize("name", ["adam.pt", "adam"])
def test_optimizer_with_unknown_name_is_not_classified_as_weight_copy(model, name):
    cs.open(create_optimizer_state(model)).save(f"input/{name}", format=None if name.endswith(".pt") else "dcp")
    cs.open("input").save("copy/")
    assert read_directory_files("copy") == read_directory_files("input")
    with raises_surgery_error(f"would lose: {name}"):
        cs.open("input").save("output.pth")

    edited = cs.open("input").scale("head", 2)
    assert "weights_only=True" in capture_error_message(edited.save, "edited/")
    edited.save("edited/", weights_only=True)
    assert not Path("edited", name).exists()


def test_weight_copy_is_listed_without_option(model):
    torch.save({"model": model.state_dict(), "optimizer": create_optimizer_state(model)}, "input/last.ckpt")
    cs.open(model).save("input/step-5", format="dcp")
    notes = cs.open("input").save("output.pth").notes
    assert "left out, since they contain the unedited weights: last.ckpt, step-5/" in notes


def test_earlier_output_inside_input_is_not_classified_as_training_state(model):
    for _ in range(2):
        cs.open("input").rename("head", "fc").drop("re:^(?!fc)").save("input/head.pth", overwrite=True)


def test_zero_directory_requires_advised_option_only_for_dcp():
    shutil.copytree(FIXTURES / "zero/stage2-4ranks", "input")
    assert "global_step1/" in cs.open("input").save("output.safetensors").notes[-1]
    message = capture_error_message(cs.open("input").save, "output", format="dcp")
    cs.open("input").save("output", format="dcp", **parse_options(message))
    assert not cs.diff("output", "output.safetensors")


def test_unknown_tensor_file_in_zero_directory_is_not_dropped():
    shutil.copytree(FIXTURES / "zero/stage2-4ranks", "input")
    torch.save({"projection": torch.ones(11)}, "input/projector.bin")
    with raises_surgery_error("would lose: projector.bin"):
        cs.open("input").save("output.safetensors")
    cs.open("input").save("output/")
    assert read_directory_files("output").keys() == {"model.safetensors", "projector.bin"}


def test_metadata_that_dcp_cannot_store_is_listed():
    save_file({"weight": torch.ones(2)}, "input.safetensors", {"author": "me", "format": "pt"})
    assert cs.open("input.safetensors").save("output", format="dcp").notes == [
        "left out, since a DCP folder has no metadata: author"
    ]


def test_overwrite_option_retains_documents_of_output_directory(model):
    Path("input/.gitattributes").write_text("upstream")
    cs.open("input").save("output/")
    for name in ("README.md", ".gitattributes", "config.json", "tokenizer.model"):
        Path("output", name).write_text(json.dumps({"owner": "user"}))

    [note] = cs.open("input").save("output/", overwrite=True).notes

    assert note.endswith("already exist in the output: .gitattributes, README.md")
    user_files = {name for name, content in read_directory_files("output").items() if b"user" in content}
    assert user_files == {"README.md", ".gitattributes"}


def test_edit_in_place_retains_legacy_format_of_directory():
    Path("input").mkdir()
    torch.save({"weight": torch.ones(2)}, "input/pytorch_model.bin", _use_new_zipfile_serialization=False)
    cs.open("input").scale("weight", 2).save("input", overwrite=True)
    assert not zipfile.is_zipfile("input/pytorch_model.bin")
    assert torch.load("input/pytorch_model.bin", weights_only=False)["weight"].tolist() == [2, 2]
