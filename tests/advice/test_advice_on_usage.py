"""The advice in each usage error leads to a command with the intended result."""

import os
import pathlib
import re
import sys

import pytest
import torch
from advice_parsing import parse_shell_options
from helpers import assert_identical, assert_same_tensors
from torch import nn

import ckptsurgeon as cs


@pytest.fixture(autouse=True)
def _input_files(_isolate_test):
    os.mkdir("sub")
    for value, path in enumerate(("a.pth", "a.ckpt", "sub/a.pth"), 1):
        torch.save({"w": torch.full((2,), float(value))}, path)


def read_output_values():
    """Return the values of each file in `out`, which must be in bfloat16."""
    tensors = [torch.load(path)["w"] for path in pathlib.Path("out").rglob("*") if path.is_file()]
    assert {tensor.dtype for tensor in tensors} == {torch.bfloat16}
    return sorted(tensor[0].item() for tensor in tensors)


def get_usage_error(run, line):
    """Return the error message of `line`, without the usage text above it."""
    return run(line, code=2).stderr.partition("Error: ")[2]


def test_advice_adds_missing_output_option(run):
    to_path, in_place = parse_shell_options(get_usage_error(run, "cast bf16 a.pth"), PATH="out/b.pth")
    run(f"cast bf16 a.pth {to_path}")
    run(f"cast bf16 a.pth {in_place}")
    assert read_output_values() == [1]
    assert_identical(torch.load("a.pth"), torch.load("out/b.pth"))


def test_advice_adds_missing_edit_steps(run):
    pathlib.Path("recipe").write_text("cast bf16")
    for number, option in enumerate(
        parse_shell_options(get_usage_error(run, "apply a.pth -o b.pth"), STEP="cast bf16", FILE="recipe")
    ):
        run(f"apply {option} a.pth -o out/{number}.pth")
    assert read_output_values() == [1, 1]


def test_advice_adds_template_field_to_output_option(run):
    run(f"cast bf16 a.pth a.ckpt {parse_shell_options(get_usage_error(run, 'cast bf16 a.pth a.ckpt -o b.pth'))[-1]}")
    assert read_output_values() == [1, 2]


@pytest.mark.parametrize(("other", "expected"), [("a.ckpt", [1, 2]), ("sub/a.pth", [1, 3])])
def test_advice_fixes_output_collision(run, other, expected):
    message = run(f"cast bf16 a.pth {other} -o out/{{stem}}.pth", code=2).stderr
    run(f"cast bf16 a.pth {other} -o out/{re.search('Include (.+) in the output', message)[1]}/{{stem}}.pth")
    assert read_output_values() == expected


def test_advice_fixes_unquoted_step(run):
    message = run("apply -e cast bf16 a.pth -o out/b.pth", code=2).stderr
    run(f"apply {re.search('a separate -e: (.+)[.]', message)[1]} a.pth -o out/b.pth")
    assert read_output_values() == [1]


def test_advice_fixes_misspelled_step(run):
    message = run("apply -e 'csat bf16' a.pth -o out/b.pth", code=2).stderr
    run(f"apply -e '{re.search('Did you mean (.+)[?]', message)[1]} bf16' a.pth -o out/b.pth")
    assert read_output_values() == [1]


@pytest.mark.parametrize("value", [True, False, None])
def test_advice_corrects_python_literal_in_set_step(run, value):
    message = run(f"set done {value} a.pth -o b.pth", code=2).stderr
    as_json, as_text = re.search(r"The JSON literal is (\w+)\. For the string, pass (.+)\.", message).groups()
    run(f"apply -e 'set done {as_json}' a.pth -o b.pth")
    run(f"set done {as_text} a.pth -o c.pth")
    assert torch.load("b.pth")["done"] is value
    assert torch.load("c.pth")["done"] == str(value)


def test_reinit_advice_adds_missing_init_or_model_option(run, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "nets", raising=False)
    pathlib.Path("nets.py").write_text("import torch\nbuild = lambda: torch.nn.LayerNorm(2)")
    torch.save({"weight": torch.full((2,), 7.0), "bias": torch.full((2,), 7.0)}, "a.pth")
    factory = re.search(r"such as (\S+)", run("reinit --model nets a.pth -o b.pth", code=2).stderr)[1]
    message = get_usage_error(run, "reinit a.pth -o b.pth")
    by_scheme, by_model = parse_shell_options(
        message.replace("MODULE:FACTORY", factory), SELECTOR="bias", SCHEME="zeros"
    )
    run(f"reinit {by_scheme} a.pth -o b.pth")
    run(f"reinit {by_model} a.pth -o c.pth")
    del sys.modules["nets"]
    assert_same_tensors(torch.load("b.pth"), {"weight": torch.full((2,), 7.0), "bias": torch.zeros(2)})
    assert_same_tensors(torch.load("c.pth"), nn.LayerNorm(2).state_dict())


def test_keep_option_advice_adds_required_delete_option(run):
    for name in ("step-1", "step-2"):
        run(f"snapshot {name} a.pth")
    message = run("snapshots a.pth --keep 1", code=2).stderr.partition(" requires ")[2]
    run(f"snapshots a.pth --keep 1 {parse_shell_options(message, PATTERN='step-*')[0]}")
    assert re.findall(r"step-\d", run("snapshots a.pth").stdout) == ["step-2"]


def test_suggested_shard_sizes_are_valid(run):
    message = run("convert a.pth -o b/ --shard-size large", code=2).stderr
    sizes = re.findall(r"\d+[MG]B", message)
    for size in sizes:
        run(f"convert a.pth -o {size}/ --shard-size {size}")
    assert [cs.open(size)["w"].tolist() for size in sizes] == [[1, 1]] * 2


def test_suggested_plot_formats_are_valid(run):
    pytest.importorskip("matplotlib")
    suffixes = re.findall(r"(?<= )\.\w+", run("diff a.pth a.ckpt --plot drift.xyz", code=2).stderr)
    for suffix in suffixes:
        run(f"diff a.pth a.ckpt --plot drift{suffix}", code=1)
    assert [pathlib.Path(f"drift{suffix}").read_bytes()[:4] for suffix in suffixes] == [b"\x89PNG", b"<?xm", b"%PDF"]
