"""Any chain of edits on a training checkpoint resumes like the equivalent manual edit, or the save raises."""

import copy
import os
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptsurgeon as cs

OPTIMIZERS = [
    partial(torch.optim.AdamW, amsgrad=True),
    torch.optim.NAdam,
    partial(torch.optim.SGD, momentum=0.9),
    torch.optim.SGD,
    partial(torch.optim.RMSprop, momentum=0.5, centered=True),
    torch.optim.Adagrad,
]


@dataclass
class Weight:
    name: str
    values: torch.Tensor
    group: int | None  # None for a frozen weight that the optimizer was not given
    state: dict
    is_frozen: bool = False


class ReferenceModel:
    """A model's weights in its order, each with its optimizer state. Each edit is also made to a checkpoint."""

    def __init__(self, rng):
        self.rng = rng
        self.kind = rng.choice(OPTIMIZERS)
        self.naming = rng.choice(["", "", "param_names", "keys"])
        size = partial(rng.randint, 2, rng.choice([3, 12]))
        modules = ["stem", *(f"layers.{n}.{part}" for n in range(rng.randint(1, 3)) for part in "ab"), "head"]
        grouping = rng.choice(
            [
                lambda name: 0,
                lambda name: int("bias" in name),
                lambda name: int("head" in name),
                lambda name: rng.randrange(2),
            ]
        )
        self.weights = []
        self.has_ema = rng.random() < 0.3
        for module in modules:
            rows = 2 * size()
            frozen = rng.choice([None] * 10 + ["left out", "passed"])
            for leaf, shape in [("weight", (rows, size())), ("bias", (rows,))][: rng.randint(1, 2)]:
                group = None if frozen == "left out" else grouping(f"{module}.{leaf}")
                self.weights.append(Weight(f"{module}.{leaf}", torch.randn(shape), group, {}, bool(frozen)))

    def build(self, values=None):
        parameters = {
            w.name: (values or {}).get(w.name, w.values).clone().requires_grad_(not w.is_frozen) for w in self.weights
        }
        groups = [
            {"params": [parameters[w.name] for w in self.weights if w.group == n], "lr": 0.1 / (n + 1)} for n in (0, 1)
        ]
        optimizer = self.kind(groups)
        if values is None:
            optimizer.state.update({parameters[w.name]: copy.deepcopy(w.state) for w in self.weights if w.state})
        return parameters, optimizer

    def list_group_names(self, group):
        return [weight.name for weight in self.weights if weight.group == group]

    def checkpoint(self):
        parameters, optimizer = self.build()
        train_parameters(parameters, optimizer)
        for weight in self.weights:
            weight.values = parameters[weight.name].detach()
            weight.state = optimizer.state.get(parameters[weight.name], {})
        saved = optimizer.state_dict()
        for number, group in enumerate(saved["param_groups"] if self.naming else ()):
            group["params" if self.naming == "keys" else "param_names"] = self.list_group_names(number)
        if self.naming == "keys":
            saved["state"] = {
                (self.list_group_names(0) + self.list_group_names(1))[index]: state
                for index, state in saved["state"].items()
            }
        model = {weight.name: weight.values for weight in self.weights}
        return {**({"ema": copy.deepcopy(model)} if self.has_ema else {}), "model": model, "optimizer": saved}

    def resume_training(self, saved):
        assert sorted(saved["model"]) == sorted(weight.name for weight in self.weights)
        parameters, optimizer = self.build(saved["model"])
        for number, group in enumerate(saved["optimizer"]["param_groups"] if self.naming else ()):
            names = group.pop("param_names", group["params"])
            assert names == self.list_group_names(number)
        optimizer.load_state_dict(saved["optimizer"])
        return train_parameters(parameters, optimizer)

    def choose_module(self):
        return self.rng.choice(self.weights).name.rpartition(".")[0]

    def list_module_weights(self, module):
        return [weight for weight in self.weights if weight.name.startswith(module + ".")]

    def transform_weight(self, weight, change, **fields):
        state = {key: change(value) if value.ndim else value.clone() for key, value in weight.state.items()}
        return replace(weight, values=change(weight.values), state=state, **fields)

    def transform_module(self, module, change):
        self.weights = [
            self.transform_weight(w, change) if w.name.startswith(module + ".") else w for w in self.weights
        ]

    def drop(self, checkpoint):
        module = self.choose_module()
        if not any(w.group is not None for w in self.weights if not w.name.startswith(module + ".")):
            return checkpoint
        self.weights = [weight for weight in self.weights if not weight.name.startswith(module + ".")]
        return checkpoint.drop(f"model.{module}")

    def rename(self, checkpoint):
        module = self.choose_module()
        new = f"{module}x{len(self.weights)}"
        for weight in self.list_module_weights(module):
            weight.name = weight.name.replace(module, new, 1)
        return checkpoint.rename(f"model.{module}", f"model.{new}")

    def reverse_layers(self, checkpoint):
        layer_indices = [index for index, weight in enumerate(self.weights) if weight.name.startswith("layers.")]
        numbers = sorted({self.weights[index].name.split(".")[1] for index in layer_indices})
        if len(numbers) < 2:
            return checkpoint
        new = {old: str(index) for index, old in enumerate(reversed(numbers))}
        for weight in self.list_module_weights("layers"):
            _, number, name_in_layer = weight.name.split(".", 2)
            weight.name = f"layers.{new[number]}.{name_in_layer}"
        self.weights[layer_indices[0] : layer_indices[-1] + 1] = sorted(
            self.list_module_weights("layers"), key=lambda w: w.name.split(".")[1]
        )
        for old in numbers:
            checkpoint = checkpoint.rename(f"model.layers.{old}", f"model.layers.{90 - int(old)}")
        return checkpoint.renumber("model.layers")

    def resize(self, checkpoint):
        module = self.choose_module()
        size = 2 * self.rng.randint(1, 14)
        self.transform_module(
            module, lambda tensor: torch.cat([tensor, tensor.new_zeros(size, *tensor.shape[1:])])[:size]
        )
        return checkpoint.resize(f"model.{module}", size, fill=0)

    def pick(self, checkpoint):
        weight = self.rng.choice(self.weights)
        dim = self.rng.randrange(weight.values.ndim)
        rows = self.rng.choices(range(weight.values.shape[dim]), k=self.rng.choice([2, weight.values.shape[dim]]))
        vars(weight).update(
            vars(self.transform_weight(weight, lambda tensor: tensor.index_select(dim, torch.tensor(rows))))
        )
        return checkpoint.pick(f"model.{weight.name}", rows, dim=dim)

    def permute(self, checkpoint):
        weight = self.rng.choice(self.weights)
        vars(weight).update(vars(self.transform_weight(weight, lambda tensor: tensor.t().contiguous())))
        return checkpoint.permute(f"model.{weight.name}", range(weight.values.ndim)[::-1])

    def split(self, checkpoint):
        module = self.choose_module()
        if any(len(weight.values) % 2 for weight in self.list_module_weights(module)):
            return checkpoint
        parts = [
            self.transform_weight(
                w,
                lambda tensor, half=half: tensor.chunk(2)[half].clone(),
                name=w.name.replace(module, module + side, 1),
            )
            for half, side in enumerate("LR")
            for w in self.list_module_weights(module)
        ]
        index = self.find_index(self.list_module_weights(module)[0])
        self.weights[index : index + len(parts) // 2] = parts
        return checkpoint.split(f"model.{module}", f"model.{module}{{L,R}}")

    def split_and_join(self, checkpoint):
        module = self.choose_module()
        if any(len(weight.values) % 2 for weight in self.list_module_weights(module)):
            return checkpoint
        return checkpoint.split(f"model.{module}", f"model.{module}{{l,r}}").concat(
            f"model.{module}{{l,r}}", f"model.{module}"
        )

    def layers(self, checkpoint):
        old = self.list_module_weights("layers")
        numbers = sorted({int(weight.name.split(".")[1]) for weight in old})
        if not numbers:
            return checkpoint
        order = self.rng.choices(numbers, k=self.rng.randint(1, 4))
        new = [
            self.transform_weight(
                weight, torch.clone, name=weight.name.replace(f"layers.{number}.", f"layers.{index}.")
            )
            for index, number in enumerate(order)
            for weight in self.list_module_weights(f"layers.{number}")
        ]
        if all(weight.group is None for weight in new):
            return checkpoint
        index = self.find_index(old[0])
        self.weights[index : index + len(old)] = new
        return checkpoint.layers("model.layers", order)

    def find_index(self, weight):
        return [candidate.name for candidate in self.weights].index(weight.name)

    def duplicate(self, checkpoint):
        module = self.choose_module()
        old = self.list_module_weights(module)
        new = f"{module}d{self.rng.randrange(1 << 20)}"
        index = self.find_index(old[-1]) + 1
        self.weights[index:index] = [
            self.transform_weight(w, torch.clone, name=w.name.replace(module, new, 1)) for w in old
        ]
        return checkpoint.duplicate(f"model.{module}", f"model.{new}")

    def reshape(self, checkpoint):
        weight = self.rng.choice(self.weights)
        vars(weight).update(vars(self.transform_weight(weight, lambda tensor: tensor.reshape(-1, 1).clone())))
        return checkpoint.reshape(f"model.{weight.name}", (-1, 1))

    def unstack_and_stack(self, checkpoint):
        """Unstack a weight, and stack its slices in reverse order."""
        weight = self.rng.choice(self.weights)
        if weight.values.ndim < 2:
            return checkpoint
        name = f"model.{weight.name}"
        last = weight.values.shape[1] - 1
        vars(weight).update(vars(self.transform_weight(weight, lambda tensor: tensor.flip(1))))
        return checkpoint.unstack(name, f"{name}{{0..{last}}}", dim=1).stack(f"{name}{{{last}..0}}", name, dim=1)

    def scale(self, checkpoint):
        module = self.choose_module()
        for weight in self.list_module_weights(module):
            weight.values = weight.values * 0.5
        return checkpoint.scale(f"model.{module}", 0.5)

    def map(self, checkpoint):
        function = self.rng.choice([torch.neg, lambda tensor: torch.cat([tensor, tensor])])
        module = self.choose_module()
        for weight in self.list_module_weights(module):
            weight.values = function(weight.values)
            weight.state = {}
        return checkpoint.map(f"model.{module}", function)

    def reinit(self, checkpoint):
        module = self.choose_module()
        for weight in self.list_module_weights(module):
            weight.values = torch.full_like(weight.values, 0.5)
            weight.state = {}
        if self.rng.random() < 0.5:
            return checkpoint.reinit(f"model.{module}", init=0.5)
        return checkpoint.copy_from(
            {f"model.{w.name}": w.values for w in self.list_module_weights(module)}, only=f"model.{module}"
        )

    def cast(self, checkpoint):
        for weight in self.weights:
            weight.values = weight.values.bfloat16().float()
        return checkpoint.cast("bf16").cast("fp32")

    def merge(self, checkpoint):
        zeros = {f"model.{weight.name}": torch.zeros_like(weight.values) for weight in self.weights}
        for weight in self.weights:
            weight.values = weight.values / 2
        return checkpoint.merge(zeros, only="model")


EDITS = [
    "drop",
    "rename",
    "reverse_layers",
    "resize",
    "pick",
    "permute",
    "split",
    "split_and_join",
    "reinit",
    "cast",
    "merge",
    "layers",
    "duplicate",
    "reshape",
    "unstack_and_stack",
    "scale",
    "map",
]


def train_parameters(parameters, optimizer):
    for step in range(3):
        for parameter in parameters.values():
            parameter.grad = (parameter.detach() * 3 + step).sin() if parameter.requires_grad else None
        optimizer.step()
    return parameters


def edit_then_resume(seed, edits):
    """Apply random edits, verify the resumed run, and return whether the save succeeded."""
    torch.manual_seed(seed)
    reference = ReferenceModel(random.Random(seed))
    torch.save(reference.checkpoint(), "a.pth")
    checkpoint = cs.open("a.pth")
    for edit in edits:
        checkpoint = getattr(reference, edit)(checkpoint)
    try:
        checkpoint.save("b.pth", independent="ema" if reference.has_ema else None)
    except cs.SurgeryError as error:
        assert "Cannot apply this edit" in str(error) and not os.path.exists("b.pth")
        assert not reference.naming or (reference.naming == "param_names" and "specifies its index" in str(error))
        return False
    saved = torch.load("b.pth")
    os.unlink("b.pth")
    torch.testing.assert_close(reference.resume_training(saved), train_parameters(*reference.build()), rtol=0, atol=0)
    return True


@settings(max_examples=300)
@given(st.integers(0, 1 << 30), st.lists(st.sampled_from(EDITS), min_size=1, max_size=5))
def test_resumed_run_equals_manual_edit(seed, edits):
    edit_then_resume(seed, edits)


def test_most_single_edits_propagate_to_optimizer_state():
    outcomes = Counter(edit_then_resume(seed, [EDITS[seed % len(EDITS)]]) for seed in range(170))
    assert outcomes[True] > 4 * outcomes[False] > 0
