"""Applying an error's advice on a selector, an edit or a format yields the values that torch computes."""

import io
import json
import os
import pathlib
import re

import pytest
import torch
from advice_parsing import (
    apply_suggested_steps,
    capture_error_message,
    parse_options,
    parse_shell_options,
    parse_shell_steps,
)
from helpers import assert_identical, assert_same_tensors, build_net, build_tied_model
from safetensors import deserialize
from safetensors.torch import load_file
from torch import nn

import ckptsurgeon as cs


def parse_last_quoted(message):
    """Return the last text in single quotes."""
    return re.findall(r"(?<!\w)'([^']+)'", message)[-1]


def parse_suggestion(message):
    return re.search(r"Did you mean (.+?)(?: or |\?)", message)[1]


def test_selector_typo_suggests_existing_name():
    weights = build_net().state_dict()
    checkpoint = cs.open(weights)
    assert list(checkpoint.keep(parse_suggestion(capture_error_message(checkpoint.keep, "haed")))) == [
        "head.weight",
        "head.bias",
    ]
    assert list(checkpoint.keep(parse_suggestion(capture_error_message(checkpoint.keep, "*.runing_var")))) == [
        "body.1.running_var"
    ]
    assert torch.equal(
        checkpoint[parse_suggestion(capture_error_message(checkpoint.__getitem__, "head.bais"))], weights["head.bias"]
    )


def test_unsupported_selector_suggests_valid_selector():
    checkpoint = cs.open({"h.attn.w": torch.ones(1), "h.mlp.w": torch.ones(1)})
    assert list(checkpoint.keep(parse_last_quoted(capture_error_message(checkpoint.keep, "")))) == [
        "h.attn.w",
        "h.mlp.w",
    ]
    assert list(checkpoint.drop(parse_last_quoted(capture_error_message(checkpoint.drop, "type:Attention")))) == [
        "h.mlp.w"
    ]
    regex_example = re.search(r"use (re:\w+)", capture_error_message(checkpoint.keep, "h.{attn"))[1]
    assert list(checkpoint.keep(regex_example.replace("REGEX", "at+n"))) == ["h.attn.w"]


def test_shadowed_rule_error_suggests_reordering_rules():
    checkpoint = cs.open(nn.Linear(1, 1).state_dict())
    with pytest.warns(cs.SurgeryWarning, match="Move it before them") as caught:
        rules = {"*": 1, "bias": 2}
        checkpoint.reinit(init=rules)
    shadowed_selector = parse_last_quoted(str(caught[0].message))
    assert [
        tensor.item()
        for tensor in checkpoint.reinit(init={shadowed_selector: rules[shadowed_selector]} | rules).values()
    ] == [1, 2]


def test_partial_tie_selection_error_lists_all_tied_names():
    weights = build_tied_model().state_dict()
    checkpoint = cs.open(weights)
    names = re.search(r"the tie's names are (.+)\.", capture_error_message(checkpoint.cast, "fp16", exclude="head"))[1]
    result = checkpoint.cast("fp16", exclude=re.split(", | and ", names))
    assert_same_tensors(result, {name: tensor.half() if "mix" in name else tensor for name, tensor in weights.items()})


def test_extract_of_several_paths_suggests_keep_step():
    weights = build_net().state_dict()
    checkpoint = cs.open(weights)
    result = apply_suggested_steps(checkpoint, capture_error_message(checkpoint.extract, "body.{0,3}"))
    assert_same_tensors(result, {name: weights[name] for name in weights if name.startswith(("body.0", "body.3"))})


def test_renumber_suggests_existing_layer_list():
    weights = build_net().state_dict()
    checkpoint = cs.open(weights)
    parent = re.search(r"There are numbered layers in (.+)\.", capture_error_message(checkpoint.renumber, "head"))[1]
    assert_same_tensors(
        checkpoint.renumber(parent), {name.replace("body.3", "body.2"): weights[name] for name in weights}
    )


def test_rename_error_example_is_valid():
    checkpoint = cs.open({"layers.1.w": torch.ones(1)})
    rule = re.search(
        "as in '(.+)' to '(.+)'", capture_error_message(checkpoint.rename, "layers", "blocks.{i}")
    ).groups()
    assert_same_tensors(checkpoint.rename(*rule), {"blocks.0.w": torch.ones(1)})


def test_concat_and_pick_error_examples_are_valid():
    checkpoint = cs.open({f"layers.0.{name}": torch.arange(4) + 4 * n for n, name in enumerate("qkv")})
    joined = checkpoint.concat(
        parse_last_quoted(capture_error_message(checkpoint.concat, "layers.0.q", "qkv")), "qkv.{i}"
    )
    indices = re.search(r"as in (.+)\.", capture_error_message(joined.pick, "qkv", "0:3"))[1]
    assert joined.pick("qkv", indices)["qkv.0"].tolist() == [0, 2, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("edit", "dropped", "expected"),
    [
        (lambda checkpoint: checkpoint.rename("a", "b"), "b", {"b": [0, 1], "t": [4, 5], "u": [4, 5]}),
        (lambda checkpoint: checkpoint.split("a", "{b,c}"), "b", {"b": [0], "c": [1], "t": [4, 5], "u": [4, 5]}),
        (lambda checkpoint: checkpoint.split("t", "{x,y}"), "u", {"a": [0, 1], "b": [2, 3], "x": [4], "y": [5]}),
    ],
)
def test_name_collision_error_suggests_drop_step(edit, dropped, expected):
    opened = cs.open({"a": torch.tensor([0, 1]), "b": torch.tensor([2, 3])} | dict.fromkeys("tu", torch.tensor([4, 5])))
    assert re.search(rf"(?s)\b{dropped}\b.*or drop .* first", capture_error_message(edit, opened))
    assert {name: tensor.tolist() for name, tensor in edit(opened.drop(dropped)).items()} == expected


def test_resize_of_integer_tensor_suggests_fill_option():
    checkpoint = cs.open({"ids": torch.tensor([3, 4])})
    result = checkpoint.resize("ids", 3, **parse_options(capture_error_message(checkpoint.resize, "ids", 3)))
    assert_same_tensors(result, {"ids": torch.tensor([3, 4, 0])})


def test_cast_accepts_each_suggested_dtype():
    values = torch.randn(8)
    checkpoint = cs.open({"w": values})
    dtypes = set()
    for name in re.split(", | or ", re.search(r"Use (.+)\.", capture_error_message(checkpoint.cast, "int8"))[1]):
        output = checkpoint.cast(name)["w"]
        dtypes.add(output.dtype)
        assert_identical(output, values.to(output.dtype))
    assert len(dtypes) == 8


def test_cast_overflow_suggests_exclude_option_or_wider_dtype():
    weights = {"large": torch.tensor([1e6]), "small": torch.ones(1)}
    checkpoint = cs.open(weights)
    message = capture_error_message(checkpoint.cast("fp16").save, "b.pth")
    assert_same_tensors(checkpoint.cast("fp16", **parse_options(message)), weights | {"small": torch.ones(1).half()})
    assert_same_tensors(
        apply_suggested_steps(checkpoint, message), {name: tensor.bfloat16() for name, tensor in weights.items()}
    )


def test_merge_overflow_suggests_wider_dtype():
    checkpoint = cs.open({"w": torch.ones(1).half()})
    other = {"w": torch.tensor([2.0**15]).half()}
    message = capture_error_message(checkpoint.merge(other, weight=4).save, "b.pth")
    assert_same_tensors(
        apply_suggested_steps(checkpoint, message).merge(other, weight=4), {"w": torch.tensor([2.0**17]).bfloat16()}
    )


def test_complex_source_for_real_tensor_suggests_exclude_option():
    checkpoint = cs.open({"z": torch.ones(1), "w": torch.ones(1)})
    source = {"z": torch.tensor([1j]), "w": torch.zeros(1)}
    result = checkpoint.copy_from(source, **parse_options(capture_error_message(checkpoint.copy_from, source)))
    assert_same_tensors(result, {"z": torch.ones(1), "w": torch.zeros(1)})


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda checkpoint: checkpoint.pick("fc.weight", [1]), lambda values: values[1:2]),
        (lambda checkpoint: checkpoint.merge({"fc.weight": torch.zeros(4, 4)}), lambda values: values / 2),
        (lambda checkpoint: checkpoint.extract("fc.weight").rename("tensor", "fc.weight"), lambda values: values),
    ],
)
def test_edit_of_quantized_weight_suggests_cast_step(edit, expected):
    codes = torch.randn(4, 4).to(torch.float8_e4m3fn)
    opened = cs.open({"fc.weight": codes, "fc.weight_scale_inv": torch.full((1, 1), 4.0)})
    result = edit(apply_suggested_steps(opened, capture_error_message(edit, opened)))
    assert_same_tensors(result, {"fc.weight": expected(codes.bfloat16() * 4)})


def test_set_value_over_tensors_suggests_drop_step():
    checkpoint = cs.open({"ema": {"w": torch.ones(1)}, "epoch": 1})
    apply_suggested_steps(checkpoint, capture_error_message(checkpoint.set, "ema", None)).set("ema", None).save("b.pth")
    assert torch.load("b.pth") == {"epoch": 1, "ema": None}


def test_set_with_misspelled_name_suggests_existing_name_or_new_option():
    content = {"epoch": 1, "groups": [{"lr": 1.0}, {"lr": 2.0}]}
    checkpoint = cs.open(content)

    def set_and_reload(*arguments, **keywords):
        checkpoint.set(*arguments, **keywords).save("b.pth", overwrite=True)
        return torch.load("b.pth")

    for typo, value in (("epochs", 5), ("lr", 0.5)):
        assert set_and_reload(
            typo, value, **parse_options(capture_error_message(checkpoint.set, typo, value))
        ) == content | {typo: value}
    assert set_and_reload(parse_suggestion(capture_error_message(checkpoint.set, "epochs", 5)), 5) == content | {
        "epoch": 5
    }
    for name in (
        parse_suggestion(capture_error_message(checkpoint.set, "lr", 0.5)),
        parse_last_quoted(capture_error_message(checkpoint.set, "groups.lr", 0.5)),
    ):
        assert set_and_reload(name, 0.5) == content | {"groups": [{"lr": 0.5}] * 2}


@pytest.mark.parametrize(
    ("name", "argument", "expected_with_example", "expected_with_new"),
    [("lr", ".5", 0.5, ".5"), ("tag", "1.20", "1.20", 1.2)],
)
def test_set_type_change_suggests_value_syntax_or_new_option(
    run, name, argument, expected_with_example, expected_with_new
):
    torch.save({"lr": 1.0, "tag": "1.10"}, "a.pth")
    message = run(f"set {name} {argument} a.pth -o b.pth", code=1).stderr
    run(f"set {name} {re.search('like (.+), or', message)[1]} a.pth -o b.pth")
    run(f"set {name} {argument} {parse_shell_options(message)[0]} a.pth -o c.pth")
    assert (torch.load("b.pth")[name], torch.load("c.pth")[name]) == (expected_with_example, expected_with_new)


def test_set_number_over_string_shows_python_example():
    checkpoint = cs.open({"tag": "1.10"})
    example = re.search("like (.+), or", capture_error_message(checkpoint.set, "tag", 1.2))[1]
    assert checkpoint.set("tag", eval(example)).value("tag") == "1.20"


def test_getitem_of_non_tensor_suggests_value_method():
    checkpoint = cs.open({"epoch": 3})
    assert apply_suggested_steps(checkpoint, capture_error_message(checkpoint.__getitem__, "epoch")) == 3


@pytest.mark.parametrize("in_shell", [False, True])
def test_rename_in_pickled_model_suggests_state_dict_output(run, in_shell):
    model = build_net()
    torch.save(model, "a.pt")
    edited = cs.open("a.pt").rename("head", "fc")
    if in_shell:
        line = "apply -e 'rename head fc' a.pt -o b.pt"
        run(f"{line} {parse_shell_steps(run(line, code=1).stderr)[0]}")
    else:
        apply_suggested_steps(edited, capture_error_message(edited.save, "b.pt")).save("b.pt")
    edited.save("b" + re.search(r"Save as (\.\w+)", capture_error_message(edited.save, "c.pt"))[1])
    for output in (torch.load("b.pt"), load_file("b.safetensors")):
        assert_same_tensors(output, {name.replace("head", "fc"): tensor for name, tensor in model.state_dict().items()})


@pytest.mark.parametrize("wrap", [dict, lambda weights: {"lr": 0.1, "args": {"seed": 1}, "module": weights}])
def test_edit_of_embedded_checkpoint_suggests_valid_step(wrap):
    inner = io.BytesIO()
    weights = nn.Linear(2, 2).state_dict()
    torch.save(wrap(weights), inner)
    torch.save({"blob": inner.getvalue()}, "a.pth")
    edited = cs.open("a.pth").cast("fp16")
    apply_suggested_steps(edited, capture_error_message(edited.save, "b.pth")).save("b.pth")
    assert_same_tensors(cs.open("b.pth"), {name: tensor.half() for name, tensor in weights.items()})


def test_unsupported_dtype_suggests_drop_step_or_other_format():
    weights = {"z": torch.ones(1, dtype=torch.complex128), "w": torch.ones(1)}
    checkpoint = cs.open(weights)
    name, suffix = re.search(
        r"(?s)store (\w+) .*Drop it, or save as (\.\w+)", capture_error_message(checkpoint.save, "b.safetensors")
    ).groups()
    checkpoint.drop(name).save("b.safetensors")
    checkpoint.save(f"b{suffix}")
    assert_same_tensors(load_file("b.safetensors"), {"w": weights["w"]})
    assert_same_tensors(torch.load(f"b{suffix}"), weights)


def test_save_accepts_each_suggested_suffix():
    weights = build_net().state_dict()
    checkpoint = cs.open(weights)
    suffixes = re.findall(r"(?<= )(\.\w+|/)", capture_error_message(checkpoint.save, "b.onnx"))
    for suffix in suffixes:
        path = f"b{suffix}"
        checkpoint.save(path)
        file = os.path.join(path, "model.safetensors") if suffix == "/" else path
        assert_same_tensors(load_file(file) if file.endswith("safetensors") else torch.load(file), weights)
    assert len(suffixes) == 8


def test_existing_output_error_suggests_overwrite_option():
    torch.save({}, "b.pth")
    weights = build_net().state_dict()
    checkpoint = cs.open(weights)
    checkpoint.save("b.pth", **parse_options(capture_error_message(checkpoint.save, "b.pth")))
    assert_same_tensors(torch.load("b.pth"), weights)


def test_invalid_path_suggests_existing_files():
    os.mkdir("run")
    for name in ("best", "last"):
        torch.save({name: torch.ones(1)}, f"run/{name}.pth")
    assert list(cs.open(parse_suggestion(capture_error_message(cs.open, "run/lats.pth")))) == ["last"]
    listed = re.search("Pass one of its files: (.+)", capture_error_message(cs.open, "run"))[1].split(", ")
    assert sorted(name for file in listed for name in cs.open(f"run/{file}")) == ["best", "last"]


def test_reinit_with_ambiguous_model_prefix_suggests_selector():
    checkpoint = cs.open({"model": build_net().state_dict(), "ema": build_net().state_dict()})
    message = capture_error_message(checkpoint.reinit, "*.head", model=build_net())
    result = checkpoint.reinit(**parse_options(message, PART="ema.head"), model=build_net(), seed=1)
    model = build_net()
    cs.reinit(model, "head", seed=1)
    assert_same_tensors(result, dict(checkpoint) | model.head.state_dict(prefix="ema.head."))


def test_reinit_of_names_absent_from_model_suggests_option():
    checkpoint = cs.open(build_net().state_dict() | {"aux.weight": torch.ones(2, 2)})
    message = capture_error_message(checkpoint.reinit, "{head,aux}", model=build_net())
    result = checkpoint.reinit("{head,aux}", **parse_options(message), model=build_net(), seed=1)
    model = build_net()
    cs.reinit(model, "head", seed=1)
    assert_same_tensors(result, dict(checkpoint) | model.head.state_dict(prefix="head."))


def test_unpicklable_value_error_suggests_drop_step():
    checkpoint = cs.open({"w": torch.ones(1), "hook": lambda: None})
    assert "Drop that value first" in capture_error_message(checkpoint.save, "b.pth")
    checkpoint.drop("hook").save("b.pth")
    assert_same_tensors(torch.load("b.pth"), {"w": torch.ones(1)})


def test_dtype_unknown_to_torch_suggests_other_format_or_drop_step():
    header = {
        "w": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [1, 4]},
    }
    text = json.dumps(header).encode()
    pathlib.Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + b"\x07abc")
    checkpoint = cs.open("a.safetensors")
    suffix = re.search(r"Save as (\.\w+), or drop them", capture_error_message(checkpoint.save, "b.pth"))[1]
    checkpoint.save(f"b{suffix}")
    checkpoint.drop("six").save("b.pth")
    assert dict(deserialize(pathlib.Path(f"b{suffix}").read_bytes()))["six"]["data"] == b"abc"
    assert torch.load("b.pth")["w"].tolist() == [7]
