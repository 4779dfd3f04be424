"""Synthetic checkpoint layouts: after random edits, the output equals the manual edit, or the save raised."""

import random
import string
from collections import Counter, OrderedDict
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from helpers import assert_identical
from torch import nn

import ckptsurgeon as cs

CASE_COUNT = 200
ROLES = ("weight", "ema", "master", "momentum", "variance")


@dataclass(frozen=True)
class Parameter:
    """One weight with all that may depend on it. The reference edits work on these."""

    name: str
    tensors: dict

    def transform(self, function, name=None):
        return Parameter(name or self.name, {role: function(tensor) for role, tensor in self.tensors.items()})


def generate_key(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=6))


def build_model(rng):
    width = rng.choice([8, 12, 32])
    layers = nn.Sequential(*(nn.Sequential(OrderedDict(mix=nn.Linear(width, width))) for _ in range(rng.randint(2, 4))))
    return nn.Sequential(OrderedDict(stem=nn.Linear(6, width), layers=layers, head=nn.Linear(width, 10)))


def train_parameters(model, rng):
    """Trains for a few steps, so that the state has the statistics of real gradients."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, betas=(rng.choice([0.5, 0.9]), 0.99))
    averages = [parameter.detach().clone() for parameter in model.parameters()]
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(torch.randn(8, 6)), torch.randint(10, (8,))).backward()
        optimizer.step()
        for average, parameter in zip(averages, model.parameters(), strict=True):
            average.lerp_(parameter.detach(), 0.3)
    parameters = []
    for average, (name, parameter) in zip(averages, model.named_parameters(), strict=True):
        parameter_state = optimizer.state[parameter]
        tensors = [
            parameter.detach().half(),
            average,
            parameter.detach().clone(),
            parameter_state["exp_avg"],
            parameter_state["exp_avg_sq"],
        ]
        parameters.append(Parameter(name, dict(zip(ROLES, tensors, strict=True))))
    return parameters


def flatten_tensors(parameters, role):
    flat = torch.cat([parameter.tensors[role].flatten() for parameter in parameters])
    return nn.functional.pad(flat, (0, -len(flat) % 16))


ENCODERS = {
    "named": lambda parameters, role: {p.name: p.tensors[role] for p in parameters},
    "prefixed": lambda parameters, role: {f"inner.{p.name}": p.tensors[role] for p in parameters},
    "mangled": lambda parameters, role: {p.name.replace(".", "_"): p.tensors[role] for p in parameters},
    "slots": lambda parameters, role: {p.name: {"value": p.tensors[role], "updates": 4} for p in parameters},
    "list": lambda parameters, role: [p.tensors[role] for p in parameters],
    "list_of_dicts": lambda parameters, role: [{"value": p.tensors[role]} for p in parameters],
    "numbered": lambda parameters, role: {number: p.tensors[role] for number, p in enumerate(parameters)},
    "flat": flatten_tensors,
    "buckets": lambda parameters, role: list(flatten_tensors(parameters, role).chunk(2)),
}


class SyntheticLayout:
    def __init__(self, rng):
        model = build_model(rng)
        self.parameters = train_parameters(model, rng)
        self.model_key = generate_key(rng)
        self.mirrors = [
            (role, generate_key(rng), generate_key(rng), rng.choice(list(ENCODERS)))
            for role in rng.sample(ROLES[1:], rng.randint(1, 3))
        ]
        self.constants = {generate_key(rng): torch.rand(rng.randint(3000, 4000)), generate_key(rng): 7}
        if rng.random() < 0.3:
            for module in model.modules():
                if isinstance(module, nn.Linear):
                    module.reset_parameters()
            self.constants[generate_key(rng)] = model.state_dict()

    def build_content(self):
        content = {self.model_key: ENCODERS["named"](self.parameters, "weight")}
        for role, outer_key, inner_key, encoder in self.mirrors:
            content[outer_key] = {inner_key: ENCODERS[encoder](self.parameters, role), "decay": 0.9}
        return content | self.constants

    def transform_module(self, module, function):
        self.parameters = [p.transform(function) if p.name.startswith(f"{module}.") else p for p in self.parameters]

    def choose_module(self, rng):
        return rng.choice(self.parameters).name.rpartition(".")[0]

    def get_row_count(self, module):
        return next(len(p.tensors["weight"]) for p in self.parameters if p.name.startswith(f"{module}."))

    def pick_rows(self, checkpoint, rng):
        module = self.choose_module(rng)
        row_count = self.get_row_count(module)
        rows = rng.sample(range(row_count), rng.choice([row_count, max(1, row_count // 2)]))
        self.transform_module(module, lambda tensor: tensor[rows])
        return checkpoint.pick(f"{self.model_key}.{module}", rows)

    def add_rows(self, checkpoint, rng):
        module = self.choose_module(rng)
        self.transform_module(module, lambda tensor: torch.cat([tensor, tensor.new_zeros(2, *tensor.shape[1:])]))
        return checkpoint.resize(f"{self.model_key}.{module}", "+2", fill=0)

    def rename_module(self, checkpoint, rng):
        module = self.choose_module(rng)
        new_module = module + generate_key(rng)
        self.parameters = [replace(p, name=p.name.replace(f"{module}.", f"{new_module}.")) for p in self.parameters]
        return checkpoint.rename(f"{self.model_key}.{module}", f"{self.model_key}.{new_module}")

    def drop_module(self, checkpoint, rng):
        module = self.choose_module(rng)
        if module.startswith("layers"):
            return checkpoint
        self.parameters = [p for p in self.parameters if not p.name.startswith(f"{module}.")]
        return checkpoint.drop(f"{self.model_key}.{module}")

    def reorder_layers(self, checkpoint, rng):
        layers = [p for p in self.parameters if p.name.startswith("layers.")]
        order = rng.choices(sorted({int(p.name.split(".")[1]) for p in layers}), k=rng.randint(2, 4))
        new_layers = [
            p.transform(torch.clone, p.name.replace(f"layers.{old}.", f"layers.{new}."))
            for new, old in enumerate(order)
            for p in layers
            if p.name.startswith(f"layers.{old}.")
        ]
        start = [p.name for p in self.parameters].index(layers[0].name)
        self.parameters[start : start + len(layers)] = new_layers
        return checkpoint.layers(f"{self.model_key}.layers", order)

    def split_module(self, checkpoint, rng):
        module = self.choose_module(rng)
        if self.get_row_count(module) % 2:
            return checkpoint
        old = [p for p in self.parameters if p.name.startswith(f"{module}.")]
        halves = [
            p.transform(lambda tensor, half=half: tensor.chunk(2)[half], p.name.replace(module, module + letter))
            for half, letter in enumerate("LR")
            for p in old
        ]
        start = [p.name for p in self.parameters].index(old[0].name)
        self.parameters[start : start + len(old)] = halves
        return checkpoint.split(f"{self.model_key}.{module}", f"{self.model_key}.{module}{{L,R}}")

    def scale_module(self, checkpoint, rng):
        """Scale a module. The reference also scales the copies, and does not change the moments."""
        module = self.choose_module(rng)
        for parameter in self.parameters:
            if parameter.name.startswith(f"{module}."):
                for role in ("weight", "ema", "master"):
                    parameter.tensors[role] = parameter.tensors[role] * 0
        return checkpoint.scale(f"{self.model_key}.{module}", 0)

    def rename_model(self, checkpoint, rng):
        old_key = self.model_key
        self.model_key = generate_key(rng)
        return checkpoint.rename(old_key, self.model_key)

    EDITS = (pick_rows, add_rows, rename_module, drop_module, reorder_layers, split_module, scale_module, rename_model)


def normalize_content(value):
    """Return `value` with sorted dicts and without negative zeros."""
    if isinstance(value, dict):
        return {key: normalize_content(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [normalize_content(item) for item in value]
    return value + 0 if isinstance(value, torch.Tensor) else value


def save_as_directory(layout):
    """Save the weights as safetensors and each mirror in a separate file, as accelerate saves registered objects."""
    content = layout.build_content()
    cs.open(content[layout.model_key]).rename("", layout.model_key).save("input/", overwrite=True)
    for path in Path("input").glob("custom_checkpoint_*"):
        path.unlink()
    for number, (_, outer_key, _, _) in enumerate(layout.mirrors):
        torch.save(content[outer_key], f"input/custom_checkpoint_{number}.pkl")


def run_directory_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = SyntheticLayout(rng)
    save_as_directory(layout)
    checkpoint = rng.choice(SyntheticLayout.EDITS)(layout, cs.open("input"), rng)
    try:
        checkpoint.save(f"output{seed}/")
    except cs.SurgeryError:
        return "refused"
    content = layout.build_content()
    for number, (_, outer_key, _, _) in enumerate(layout.mirrors):
        actual = torch.load(f"output{seed}/custom_checkpoint_{number}.pkl")
        assert_identical(
            normalize_content(actual), normalize_content(content[outer_key]), f"seed {seed}: {layout.mirrors}"
        )
    return "correct"


def run_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = SyntheticLayout(rng)
    torch.save(layout.build_content(), "input.pth")
    checkpoint = cs.open("input.pth")
    for edit in rng.choices(SyntheticLayout.EDITS, k=rng.randint(1, 3)):
        checkpoint = edit(layout, checkpoint, rng)
    try:
        checkpoint.save("output.pth", overwrite=True)
    except cs.SurgeryError:
        return "refused"
    assert_identical(
        normalize_content(torch.load("output.pth")),
        normalize_content(layout.build_content()),
        f"seed {seed}: {layout.mirrors}",
    )
    return "correct"


@pytest.mark.parametrize("first_seed", range(0, CASE_COUNT, 100))
def test_output_equals_manual_edit_or_save_raises(first_seed):
    outcomes = Counter(run_case(seed) for seed in range(first_seed, first_seed + 100))
    assert outcomes["correct"] >= 25, outcomes


def test_extra_files_equal_manual_edit_or_save_raises():
    outcomes = Counter(map(run_directory_case, range(60)))
    assert outcomes["correct"] >= 5, outcomes
