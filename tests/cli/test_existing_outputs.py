"""`--skip-existing` skips only complete outputs."""

import os
import pathlib
import shutil

import pytest
import torch
from advice_parsing import parse_shell_options
from helpers import read_directory_files

import ckptsurgeon as cs


@pytest.fixture(autouse=True)
def input_directories():
    for name in "ab":
        tensors = {f"h.{index}": torch.randn(500) for index in range(3)}
        cs.open(tensors).save(f"run/{name}/", config={"hidden_size": 500})


def find_largest_file(path):
    return max((file for file in [path, *path.rglob("*")] if file.is_file()), key=os.path.getsize)


def truncate_weights(path):
    weights_path = find_largest_file(path)
    os.truncate(weights_path, weights_path.stat().st_size // 2)


def truncate_weights_to_zero(path):
    os.truncate(find_largest_file(path), 0)


def delete_weights(path):
    find_largest_file(path).unlink()


def delete_shard_index(path):
    (path / "model.safetensors.index.json").unlink()


def delete_config(path):
    (path / "config.json").unlink()


def replace_with_model_card(path):
    shutil.rmtree(path)
    path.mkdir()
    (path / "README.md").write_text("model card")


@pytest.mark.parametrize(
    ("output_options", "corrupt_output"),
    [
        ("-o out/{name}.safetensors", truncate_weights),
        ("-o out/{name}.safetensors", truncate_weights_to_zero),
        ("-o out/{name}.pth", truncate_weights),
        ("-o out/{name}/", truncate_weights),
        ("-o out/{name}/", replace_with_model_card),
        ("-o out/{name}/", delete_config),
        ("-o out/{name}/ --shard-size 1500", delete_weights),
        ("-o out/{name}/ --shard-size 1500", delete_shard_index),
        ("-o out/{name}/ --format dcp", truncate_weights),
        ("-o out/{name}/ --format dcp", delete_weights),
    ],
)
def test_incomplete_output_is_not_skipped(run, output_options, corrupt_output):
    command = f"cast bf16 run/a run/b {output_options} --skip-existing"
    run(command)
    assert "2 skipped" in run(command).output
    [output_path] = pathlib.Path("out").glob("b*")
    corrupt_output(output_path)
    corrupt_files = read_directory_files("out")

    result = run(command, code=1)
    assert "1 skipped, 1 failed" in result.output
    assert "not a complete checkpoint" in result.stderr
    assert read_directory_files("out") == corrupt_files

    assert "1 ok, 1 skipped" in run(f"{command} {parse_shell_options(result.stderr)[0]}").output
    assert not cs.diff(output_path, cs.open("run/b").cast("bf16"))
    assert "2 skipped" in run(command).output
