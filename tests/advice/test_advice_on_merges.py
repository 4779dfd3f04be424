"""Applying the advice in a merge error produces the values of the method's formula."""

from functools import partial

import pytest
import torch
from advice_parsing import apply_suggested_steps, capture_error_message, parse_options, parse_shell_options
from helpers import assert_identical, assert_same_tensors, build_net, build_tiny_model, copy_state_dict, load_pretrained

import ckptsurgeon as cs


def add_task_vectors(base, first, *other_models, **keywords):
    return dict(cs.open(first).average(*other_models, method="task-arithmetic", base=base, **keywords))


def test_advice_excludes_head_missing_from_base(run):
    first = copy_state_dict(build_net())
    second = copy_state_dict(build_net())
    base = {name: tensor for name, tensor in copy_state_dict(build_net()).items() if "head" not in name}
    for name, content in {"base": base, "a": first, "b": second}.items():
        torch.save(content, f"{name}.pth")
    command = "average a.pth b.pth --method task-arithmetic --base base.pth -o c.pth"
    run(f"{command} {parse_shell_options(run(command, code=1).output)[0]}")
    for result in (
        torch.load("c.pth"),
        add_task_vectors(
            base, first, second, **parse_options(capture_error_message(add_task_vectors, base, first, second))
        ),
    ):
        assert_identical(result["head.weight"], first["head.weight"])
        expected = first["body.3.bias"] + second["body.3.bias"] - base["body.3.bias"]
        torch.testing.assert_close(result["body.3.bias"], expected)


def test_advice_suggests_merge_method_that_uses_base_option():
    base, first, second = ({"w": torch.tensor([value])} for value in (1.0, 2.0, 4.0))
    average = cs.open(first).average
    assert average(second, base=base, **parse_options(capture_error_message(average, second, base=base)))["w"] == 5


def test_advice_replaces_ties_method_for_negative_merge_weight():
    base, first, second = ({"w": torch.tensor([value])} for value in (1.0, 2.0, 4.0))
    average = partial(cs.open(first).average, second, base=base, weights=[1, -1])
    assert average(**parse_options(capture_error_message(average, method="ties", density=0.5)))["w"] == -1


def test_advice_resolves_float16_overflow():
    base, model = ({"w": torch.tensor([value]).half(), "v": torch.ones(1)} for value in (0.0, 40960.0))
    message = capture_error_message(add_task_vectors, base, model, model)
    assert add_task_vectors(base, apply_suggested_steps(cs.open(model), message), model)["w"] == 81920
    assert add_task_vectors(base, model, model, **parse_options(message))["w"] == 40960


@pytest.mark.parametrize("value", [torch.nan, 3e38])
def test_advice_excludes_diverged_tensor(value):
    base = {"w": torch.ones(1), "v": torch.ones(1)}
    model = {"w": torch.tensor([value]), "v": torch.tensor([3.0])}
    result = add_task_vectors(
        base, base, model, model, **parse_options(capture_error_message(add_task_vectors, base, base, model, model))
    )
    assert_same_tensors(result, {"w": base["w"], "v": torch.tensor([5.0])})


@pytest.mark.filterwarnings("ignore::UserWarning", "error::ckptsurgeon.SurgeryWarning")
@pytest.mark.parametrize("method", ["slerp", "ties"])
def test_advice_merges_adapters_into_base_first(method):
    def run_merge(base, first, second, **keywords):
        first = cs.open(first)
        edit = first.merge if method == "slerp" else partial(first.average, base=base, density=0.5)
        return dict(edit(second, method=method, **keywords))

    peft = pytest.importorskip("peft")
    build_tiny_model("llama").save_pretrained("base")
    peft_states = []
    merged_states = []
    for directory in "ab":
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        model = peft.get_peft_model(load_pretrained("base"), config)
        model.save_pretrained(directory)
        peft_states.append(copy_state_dict(model))
        merged_states.append(copy_state_dict(model.merge_and_unload()))
    assert "Merge each adapter into its base with merge-lora" in capture_error_message(run_merge, "base", "a", "b")
    result = run_merge("base", *(cs.open("base").merge_lora(directory) for directory in "ab"))
    torch.testing.assert_close(result, run_merge("base", *merged_states))

    without_factors = parse_options(capture_error_message(run_merge, peft_states[0], *peft_states))
    assert_same_tensors(run_merge(peft_states[0], *peft_states, **without_factors), peft_states[0])
