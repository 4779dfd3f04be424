"""After any edit of a weight in a synthetic 8-bit encoding, its decoded values are correct, or the call has raised."""

import random
import string
from typing import NamedTuple

import pytest
import torch
from advice_parsing import capture_error_message
from helpers import assert_same_tensors, raises_surgery_error
from safetensors.torch import load_file

import ckptsurgeon as cs

FP8 = torch.float8_e4m3fn
LAYERS = ("first", "second")
LAYOUTS = {  # the names of the codes, and of a further part
    "siblings": ("{layer}.{codes}", "{layer}.{part}"),
    "nested parts": ("{layer}.{codes}", "{layer}.{container}.{part}"),
    "two containers": ("{layer}.data.{codes}", "{layer}.{container}.{part}"),
    "flat": ("{layer}_{codes}", "{layer}_{part}"),
    "parallel dicts": ("model.{layer}.{codes}", "{part}.{layer}.{codes}"),
    "parallel dict of layers": ("model.{layer}.{codes}", "{container}.{layer}.{part}"),
}


class Encoding(NamedTuple):
    templates: dict[str, str]  # by role: codes, scale, and possibly zero_point
    dtype: torch.dtype
    shape: tuple[int, int]
    block: tuple[int, int]
    is_squeezed: bool

    def get_names(self, layer):
        return {role: template.format(layer=layer) for role, template in self.templates.items()}

    def create_layer(self, layer):
        """Return the tensors of `layer` and their decoded values."""
        grid = [size // side for size, side in zip(self.shape, self.block, strict=True)]
        parts = {"codes": torch.randint(0, 100, self.shape).to(self.dtype), "scale": torch.rand(grid) + 0.01}
        if "zero_point" in self.templates:
            parts["zero_point"] = torch.randint(1, 9, grid).to(torch.float32 if self.dtype is FP8 else self.dtype)
        expanded = {
            role: torch.kron(part.float(), torch.ones(self.block)) for role, part in parts.items() if role != "codes"
        }
        values = (parts["codes"].float() - expanded.get("zero_point", 0)) * expanded["scale"]
        names = self.get_names(layer)
        return {names[role]: part.squeeze() if self.is_squeezed else part for role, part in parts.items()}, values


def generate_encoding(generator):
    def generate_name(*common_names):
        return generator.choice(["".join(generator.choices(string.ascii_lowercase, k=5)), *common_names])

    codes_template, part_template = generator.choice(list(LAYOUTS.values()))
    words = {"layer": "{layer}", "codes": generate_name("weight"), "container": generate_name()}
    templates = {"codes": codes_template.format(**words)}
    templates["scale"] = part_template.format(part=generate_name("weight_scale"), **words)
    if generator.random() < 0.5:
        templates["zero_point"] = part_template.format(part=generate_name(), **words)
    rows, columns = generator.choice([(16, 16), (16, 16), (8, 32), (32, 16)])
    block = generator.choice([(rows, columns), (1, columns), (rows, 1), (1, 4), (4, 4)])
    dtype = generator.choice([torch.int8, torch.uint8, FP8])
    return Encoding(templates, dtype, (rows, columns), block, generator.random() < 0.5)


def create_checkpoint(encoding):
    tensors = {"norm.weight": torch.rand(16) + 0.5, "head.weight": torch.randn(4, 16), "head.bias": torch.randn(4)}
    values = {}
    for layer in LAYERS:
        parts, values[layer] = encoding.create_layer(layer)
        tensors |= parts
    return tensors, values


EDITS = {
    "cast": lambda checkpoint, part, other: checkpoint.cast("bf16"),
    "cast of a part": lambda checkpoint, part, other: checkpoint.cast("fp16", only=[part, "head"]),
    "scale": lambda checkpoint, part, other: checkpoint.scale([part, "head"], 2.0),
    "merge": lambda checkpoint, part, other: checkpoint.merge(other),
    "merge of a part": lambda checkpoint, part, other: checkpoint.merge(other, only=[part, "head"]),
    "pick": lambda checkpoint, part, other: checkpoint.pick(part, [1, 0]),
    "resize": lambda checkpoint, part, other: checkpoint.resize(part, 40),
    "permute": lambda checkpoint, part, other: checkpoint.permute(part, [1, 0]),
    "drop": lambda checkpoint, part, other: checkpoint.drop(part),
    "rename": lambda checkpoint, part, other: checkpoint.rename(part, "elsewhere.moved"),
}


def assert_layer_is_correct(output, tensors, names, expected_values, edit):
    codes = names["codes"]
    remaining = [name for name in names.values() if name in output]
    if codes in output and output[codes].element_size() > 1:
        assert remaining == [codes]
        torch.testing.assert_close(output[codes].float(), expected_values, rtol=0.01, atol=0)
    elif edit == "rename" and not remaining:
        assert sum(name.startswith("elsewhere.") for name in output) == len(names)
    elif edit != "drop" or remaining:
        assert_same_tensors(
            {name: output[name] for name in remaining}, {name: tensors[name] for name in names.values()}
        )


@pytest.mark.parametrize("seed", range(8))
def test_edit_of_synthetic_encoding_is_correct_or_raises(seed):
    generator = random.Random(seed)
    saved_count = 0
    for _ in range(60):
        encoding = generate_encoding(generator)
        tensors, values = create_checkpoint(encoding)
        other, _ = create_checkpoint(encoding)
        edit = generator.choice(list(EDITS))
        part = generator.choice(list(encoding.get_names("first").values()))
        print(edit, part, encoding)
        try:
            EDITS[edit](cs.open(tensors), part, other).save("output.safetensors", overwrite=True)
        except cs.SurgeryError:
            continue
        saved_count += 1
        for layer in LAYERS:
            assert_layer_is_correct(
                load_file("output.safetensors"), tensors, encoding.get_names(layer), values[layer], edit
            )
    assert saved_count > 5


@pytest.mark.parametrize("seed", range(20))
def test_plain_tensors_remain_editable_with_synthetic_encoding(seed):
    encoding = generate_encoding(random.Random(seed))
    tensors, _ = create_checkpoint(encoding)
    other, _ = create_checkpoint(encoding)
    cs.open(tensors).merge(other, only=["norm", "head"], weight=1).rename("", "net").save("output.safetensors")
    expected = tensors | {name: other[name] for name in other if name.startswith(("norm", "head"))}
    torch.testing.assert_close(load_file("output.safetensors"), {f"net.{name}": expected[name] for name in expected})


ORDINARY_TENSORS = {
    "causal mask": {
        "attn.bias": torch.ones(1, 1, 16, 16, dtype=torch.uint8).tril(),
        "attn.masked_bias": torch.tensor(-1e4),
    },
    "mask beside a scale": {"attn.tril": torch.ones(16, 16, dtype=torch.uint8).tril(), "attn.scale": torch.tensor(0.3)},
    "boolean mask": {"fc.keep": torch.eye(16, dtype=torch.bool), "fc.scale": torch.ones(16)},
    "buffer of a plain layer": {
        "fc.weight": torch.ones(16, 16),
        "fc.gain": torch.ones(16),
        "fc.counts": torch.arange(256).view(16, 16).to(torch.int8),
    },
    "matrix beside a loss": {"board": torch.arange(64).view(8, 8).to(torch.int8), "loss": torch.tensor(0.3)},
    "generator state": {"torch_state": torch.get_rng_state(), "loss": torch.tensor(0.3)},
    "stacked generator states": {"rng_states": torch.get_rng_state().repeat(2, 1), "loss_scale": torch.tensor(8.0)},
    "replay buffer": {"memory.obs": torch.arange(256).view(4, 8, 8).to(torch.uint8), "memory.priority": torch.ones(4)},
    "index table": {
        "attn.index": torch.arange(256, dtype=torch.int32).view(16, 16),
        "attn.temperature": torch.ones(16),
    },
    "FP8 without scales": {"projection": torch.ones(16, 16).to(FP8), "logit_scale": torch.tensor(4.0)},
}


@pytest.mark.parametrize("case", ORDINARY_TENSORS)
def test_plain_low_precision_tensors_are_not_classified_as_quantized(case):
    tensors = ORDINARY_TENSORS[case] | {"head.weight": torch.randn(4, 16)}
    cs.open(tensors).average(tensors).cast("bf16").save("output.safetensors")
    expected = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    assert_same_tensors(load_file("output.safetensors"), expected)


def test_cast_reports_skipped_opaque_parts():
    tensors = {"fc.q": torch.arange(64).view(8, 8).to(torch.int8), "fc.s": torch.rand(8), "fc.bias": torch.ones(8)}
    report = cs.open(tensors).cast("bf16").save("output.safetensors")
    assert report.skipped == dict.fromkeys(["fc.q", "fc.s"], "quantized as int8 in an unknown format")


def test_python_float_is_classified_as_scale():
    checkpoint = cs.open({"fc": {"q": torch.randn(8, 8).to(FP8), "scale": 0.02}})
    with raises_surgery_error("inferred from fc.scale"):
        checkpoint.merge(checkpoint)


def test_rename_must_include_parallel_scales():
    tensors = {"model.fc.weight": torch.arange(64).view(8, 8).to(torch.int8), "steps.fc.weight": torch.rand(8)}
    renamed = cs.open(tensors).rename("model.fc", "model.head")
    assert "Apply the same rename to all parts" in capture_error_message(renamed.save, "output.safetensors")
    renamed.rename("steps.fc", "steps.head").save("output.safetensors")
    assert_same_tensors(
        load_file("output.safetensors"), {name.replace("fc", "head"): tensors[name] for name in tensors}
    )
