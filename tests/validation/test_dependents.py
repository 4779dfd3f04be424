"""The Dependents invariant: mirrors of the edited weights get the edit, or the save raises."""

import copy
import os
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from advice_parsing import (
    capture_error_message,
    parse_option_alternatives,
    parse_options,
    parse_shell_options,
    parse_steps,
)
from helpers import (
    assert_identical,
    assert_same_tensors,
    build_net,
    build_tiny_model,
    copy_state_dict,
    raises_surgery_error,
    train_model,
)
from safetensors.torch import load_file, save_file
from torch import nn

import ckptsurgeon as cs


def build_ema(model):
    ema = copy_state_dict(model)
    for tensor in ema.values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.01)
    return ema


def build_checkpoint(**extra_entries):
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    return {"model": copy_state_dict(model), "optimizer": optimizer.state_dict()} | {
        key: build(model) for key, build in extra_entries.items()
    }


def save_and_load(checkpoint, **save_options):
    checkpoint.save("output.pth", overwrite=True, **save_options)
    return torch.load("output.pth", weights_only=False)


def test_pick_propagates_to_copy_and_training_resumes(run):
    content = build_checkpoint(zxq=build_ema)
    torch.save(content, "input.pth")
    output = run("pick model.head 2..0 input.pth -o output.pth").output
    assert "zxq is a copy of model" in output
    result = torch.load("output.pth")
    assert torch.equal(result["zxq"]["head.weight"], content["zxq"]["head.weight"].flip(0))
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(result["zxq"])
    optimizer.load_state_dict(result["optimizer"])
    assert torch.equal(optimizer.state[model.head.bias]["exp_avg"], content["optimizer"]["state"][7]["exp_avg"].flip(0))
    train_model(model, optimizer)


def test_copy_edited_in_second_step_is_not_edited_twice():
    content = build_checkpoint(ema=build_ema)
    result = save_and_load(cs.open(content).pick("model.head", "2..0").pick("ema.head", "2..0"))
    assert torch.equal(result["ema"]["head.bias"], content["ema"]["head.bias"].flip(0))


def test_resize_adds_identical_random_rows_to_copy():
    result = save_and_load(cs.open(build_checkpoint(ema=build_ema)).resize("model.head", 5, fill="normal"))
    assert torch.equal(result["ema"]["head.weight"][3:], result["model"]["head.weight"][3:])


@pytest.mark.parametrize(
    "edit",
    [
        lambda checkpoint: checkpoint.drop("model"),
        lambda checkpoint: checkpoint.rename("model", "network"),
        lambda checkpoint: checkpoint.duplicate("model", "teacher"),
        lambda checkpoint: checkpoint.drop("model.head", exclude="ema"),
        lambda checkpoint: checkpoint.pick("*.head", [1, 0], exclude="ema"),
        lambda checkpoint: checkpoint.keep("{model.body,ema}"),
        lambda checkpoint: checkpoint.rename("*.head", "*.fc", only="model"),
        lambda checkpoint: checkpoint.scale("model.head", 2, exclude="ema"),
        lambda checkpoint: checkpoint.reinit("model.head", init=0, exclude="ema"),
        lambda checkpoint: checkpoint.merge(build_checkpoint(ema=build_ema), exclude="ema"),
        lambda checkpoint: checkpoint.copy_from(build_checkpoint(ema=build_ema), exclude="ema"),
    ],
)
def test_copy_is_unchanged_by_whole_model_edits_and_exclusions(edit):
    content = build_checkpoint(ema=build_ema)
    assert_identical(save_and_load(edit(cs.open(content)))["ema"], content["ema"])


def test_exclusion_applies_to_single_step():
    content = build_checkpoint(ema=build_ema)
    edited = cs.open(content).scale("model", 2, exclude="ema").keep("{model,ema}").pick("model.head", [1, 0])
    assert torch.equal(save_and_load(edited)["ema"]["head.bias"], content["ema"]["head.bias"][[1, 0]])


def test_independent_model_of_same_shape_is_unchanged():
    content = build_checkpoint(critic=lambda _: copy_state_dict(train_model(build_net())))
    edited = cs.open(content).pick("model.head", [1, 0]).scale("model.body.0", 2)
    assert_identical(save_and_load(edited, weights_only=True)["critic"], content["critic"])


def test_value_edit_with_stale_copy_raises_with_valid_advice(run):
    content = build_checkpoint(ema=build_ema)
    edited = cs.open(content).scale("model.head", 2)
    message = capture_error_message(edited.save, "output.pth")
    assert "ema in the given dict is a copy" in message
    assert "ema" not in save_and_load(parse_steps(message)[0](edited))
    assert_identical(save_and_load(edited, **parse_options(message))["ema"], content["ema"])
    assert torch.equal(save_and_load(edited.scale("ema.head", 2))["ema"]["head.bias"], 2 * content["ema"]["head.bias"])
    assert any("is a copy" in problem for problem in edited.check().problems)

    torch.save(content, "input.pth")
    line = "scale model.head 2 input.pth -o shell.pth"
    run(f"{line} {parse_shell_options(run(line, code=1).stderr)[0]}")
    assert_identical(torch.load("shell.pth")["ema"], content["ema"])


def test_weakly_correlated_model_raises_with_valid_advice():
    model = nn.Sequential(OrderedDict(body=nn.Linear(64, 64), head=nn.Linear(64, 8)))
    other = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    edited = cs.open({"model": model.state_dict(), "other": other.state_dict()}).pick("model.head", [1, 0])
    message = capture_error_message(edited.save, "output.pth")
    assert "may depend on them" in message
    assert len(save_and_load(edited, **parse_options(message))["other"]["head.bias"]) == 8
    assert len(save_and_load(edited.pick("other.head", [1, 0]))["other"]["head.bias"]) == 2


@pytest.mark.parametrize("separator", ["", "_"])
def test_edit_propagates_to_copy_with_mangled_names(separator):
    weights = build_net().state_dict()
    mirror = {
        f"shadow.{name.replace('.', separator)}": tensor * 0.99 for name, tensor in weights.items() if tensor.ndim
    }
    save_file({f"model.{name}": tensor for name, tensor in weights.items()} | mirror, "input.safetensors")
    cs.open("input.safetensors").pick("model.head", [2, 0]).rename("model.head", "model.fc").save("output.safetensors")
    result = load_file("output.safetensors")
    assert torch.equal(result[f"shadow.fc{separator}weight"], mirror[f"shadow.head{separator}weight"][[2, 0]])


def test_pick_propagates_to_pickled_copy():
    model = build_net()
    torch.save({"model": model, "ema": copy.deepcopy(model).half()}, "input.pth")
    result = save_and_load(cs.open("input.pth").pick("model.head", [2, 0]))
    assert torch.equal(result["ema"].head.weight, model.head.weight[[2, 0]].half())


def build_named_state(model):
    return {
        name: {"mu": parameter.grad.clone(), "nu": parameter.grad.square(), "count": 2}
        for name, parameter in model.named_parameters()
    }


def test_name_and_shape_edits_propagate_to_named_state():
    content = build_checkpoint(solver=build_named_state)
    edited = cs.open(content).resize("model.head", 4).rename("model.head", "model.fc").drop("model.body.3")
    solver = save_and_load(edited)["solver"]
    assert sorted(solver) == ["body.0.bias", "body.0.weight", "body.1.bias", "body.1.weight", "fc.bias", "fc.weight"]
    assert solver["fc.bias"]["nu"].tolist() == [*content["solver"]["head.bias"]["nu"].tolist(), 0]
    assert solver["fc.bias"]["count"] == 2


def test_unknown_state_is_neither_cast_nor_blended_by_default():
    content = build_checkpoint(solver=build_named_state)
    other = build_checkpoint(solver=build_named_state)
    result = save_and_load(cs.open(content).average(other).cast("bf16"))
    assert result["model"]["head.bias"].dtype is torch.bfloat16
    assert_identical(result["solver"], content["solver"])
    assert cs.open(content).cast("bf16", only="solver")["solver.head.bias.mu"].dtype is torch.bfloat16
    assert list(save_and_load(cs.open(content), weights_only=True)) == ["model"]


def test_cast_of_probable_state_requires_exclude_or_independent_option():
    content = build_checkpoint(
        velocity=lambda model: {name: -tensor.flip(0) for name, tensor in build_net().named_parameters()}
    )
    message = capture_error_message(cs.open(content).cast("bf16").save, "output.pth")
    suggested = parse_options(message)
    result = save_and_load(cs.open(content).cast("bf16", exclude=suggested["exclude"]))
    assert result["velocity"]["head.bias"].dtype is torch.float32
    result = save_and_load(cs.open(content).cast("bf16"), independent=suggested["independent"])
    assert result["velocity"]["head.bias"].dtype is torch.bfloat16


def test_state_matching_actor_and_critic_raises():
    content = build_checkpoint(critic=lambda _: copy_state_dict(build_net()), solver=build_named_state)
    del content["optimizer"]
    with raises_surgery_error("solver.*may depend on them"):
        cs.open(content).pick("critic.head", [1, 0]).save("output.pth")


def test_edit_propagates_to_shadow_parameter_list():
    content = build_checkpoint(shadow=lambda model: [0.99 * parameter.detach() for parameter in model.parameters()])
    result = save_and_load(cs.open(content).pick("model.head", [2, 0]).rename("model.head", "model.fc"))
    assert torch.equal(result["shadow"][6], content["shadow"][6][[2, 0]])
    assert_identical(result["shadow"][:6], content["shadow"][:6])

    result = save_and_load(cs.open(content).drop("model.body.1"))
    assert_identical(result["shadow"], content["shadow"][:2] + content["shadow"][4:])

    edited = cs.open(content).duplicate("model.head", "model.second_head")
    message = capture_error_message(edited.save, "refused.pth")
    assert "shadow" not in save_and_load(parse_steps(message)[0](edited))


def test_value_edit_updates_master_weight_list():
    model = build_net()
    masters = [parameter.detach().clone() for parameter in model.parameters()]
    result = save_and_load(cs.open({"model": model.bfloat16().state_dict(), "fp32": masters}).scale("model.head", 0))
    assert not result["fp32"][6].any()
    assert_identical(result["fp32"][:6], masters[:6])


@pytest.mark.parametrize("shard", [slice(None), slice(0, 77)])
def test_flat_master_weights_raise_with_valid_advice(shard):
    model = build_net()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()[shard].clone()
    content = {"model": model.bfloat16().state_dict(), "buckets": {"param": flat}}
    edited = cs.open(content).scale("model.body.0", 0)
    message = capture_error_message(edited.save, "output.pth")
    assert "is a flat copy" in message
    assert list(save_and_load(parse_steps(message)[0](edited))) == ["model"]
    assert torch.equal(save_and_load(edited, **parse_options(message))["buckets"]["param"], flat)
    assert list(save_and_load(cs.open(content).rename("model.head", "model.fc"))) == ["model", "buckets"]


def test_flat_mirror_search_ignores_unrelated_vector():
    content = build_checkpoint(losses=lambda _: torch.rand(1000))
    assert torch.equal(save_and_load(cs.open(content).pick("model.head", [1, 0]))["losses"], content["losses"])


@pytest.mark.parametrize("key", ["ax", "mov_avg_param", "anchor_of_an_unknown_optimizer"])
def test_merge_updates_weight_copy_in_optimizer_state(key):
    content = build_checkpoint()
    weights = [tensor for name, tensor in content["model"].items() if name.endswith(("weight", "bias"))]
    for parameter_state, weight in zip(content["optimizer"]["state"].values(), weights, strict=True):
        parameter_state[key] = weight * 0.99
    result = save_and_load(cs.open(content).merge(build_checkpoint()))
    assert torch.equal(result["optimizer"]["state"][6][key], result["model"]["head.weight"])


@pytest.mark.parametrize("order", ["4..0", "0,2,3", "0..4,1"])
def test_expert_reordering_propagates_to_router(order):
    transformers = pytest.importorskip("transformers")
    model = build_tiny_model("mixtral", num_local_experts=5, initializer_range=0.2).eval()
    model.save_pretrained("input")
    checkpoint = cs.open("input")
    checkpoint.layers("model.layers.{i}.block_sparse_moe.experts", order).save("output/")
    router = "model.layers.1.block_sparse_moe.gate.weight"
    assert torch.equal(load_file("output/model.safetensors")[router], checkpoint.pick(router, order)[router])
    edited = transformers.AutoModelForCausalLM.from_pretrained("output")
    tokens = torch.arange(16)[None]
    if order == "4..0":
        torch.testing.assert_close(edited(tokens).logits, model(tokens).logits, atol=1e-4, rtol=1e-4)


def test_possible_router_of_unknown_list_raises_with_valid_advice():
    weights = {f"blocks.0.branches.{number}.weight": torch.randn(4, 4) for number in range(3)}
    weights["blocks.0.mixer"] = torch.tensor([1.0, 2.0, 3.0])
    edited = cs.open(weights).layers("blocks.0.branches", "2..0")
    message = capture_error_message(edited.save, "output.pth")
    assert save_and_load(parse_steps(message)[0](edited))["blocks.0.mixer"].tolist() == [3, 2, 1]
    assert save_and_load(edited, **parse_options(message))["blocks.0.mixer"].tolist() == [1, 2, 3]


def test_lora_rank_increase_preserves_update():
    lora = {
        "q.lora_down.weight": torch.randn(2, 8),
        "q.lora_up.weight": torch.randn(8, 2),
        "q.alpha": torch.tensor(1.0),
    }
    result = save_and_load(cs.open(lora).resize("q.lora_down", 5).resize("q.lora_up", 5, dim=1))

    def compute_update(tensors):
        down = tensors["q.lora_down.weight"]
        return tensors["q.alpha"] / len(down) * tensors["q.lora_up.weight"] @ down

    torch.testing.assert_close(compute_update(result), compute_update(lora))
    assert torch.linalg.matrix_rank(result["q.lora_down.weight"]) == 5


def test_scale_skips_lora_alpha_unless_named():
    lora = {"q.lora_down.weight": torch.ones(2, 8), "q.lora_up.weight": torch.ones(8, 2), "q.alpha": torch.tensor(2.0)}
    assert_same_tensors(
        dict(cs.open(lora).scale("*", 0.5)), {name: 0.5 * lora[name] for name in lora} | {"q.alpha": lora["q.alpha"]}
    )
    assert cs.open(lora).scale("*.alpha", 0.5)["q.alpha"] == 1


@pytest.mark.parametrize(("size", "row_count"), [("+2", 12), ("-2", 8), ("2", 2)])
def test_resize_by_signed_amount_reports_both_shapes(run, size, row_count):
    torch.save({"fc.weight": torch.randn(10, 8)}, "model.pth")
    assert f"(10, 8) -> ({row_count}, 8)" in run(f"resize fc {size} model.pth --in-place").output
    assert len(torch.load("model.pth")["fc.weight"]) == row_count


def test_mirror_in_another_file_raises_with_valid_advice():
    model = build_net()
    cs.open(model).save("input/")
    shadow = {"shadow_params": [0.99 * parameter.detach() for parameter in model.parameters()]}
    torch.save(shadow, "input/custom_checkpoint_0.pkl")
    cs.open("input").cast("bf16").save("cast/")
    edited = cs.open("input").pick("head", [2, 0])
    removal, retention = parse_option_alternatives(capture_error_message(edited.save, "output/"))
    edited.save("without/", **removal)
    assert os.listdir("without") == ["model.safetensors"]
    edited.save("with/", **retention)
    assert_identical(torch.load("with/custom_checkpoint_0.pkl"), shadow)


@pytest.mark.parametrize("selector", ["model.blocks", "*.blocks"])
@pytest.mark.parametrize("is_one_state_dict", [False, True])
def test_layer_repeat_propagates_to_ema_with_shared_model(selector, is_one_state_dict):
    def build_model(layer_count):
        blocks = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layer_count)))
        return nn.Sequential(OrderedDict(blocks=blocks, head=nn.Linear(4, 2)))

    model = build_model(3)
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    parts = nn.ModuleDict({"model": model, "ema": nn.ModuleDict({"online": model})})
    content = parts.state_dict() if is_one_state_dict else {name: part.state_dict() for name, part in parts.items()}
    torch.save({**content, "optimizer": optimizer.state_dict()}, "input.pth")
    result = save_and_load(cs.open("input.pth").layers(selector, [0, 1, 1, 2]))
    old_state = optimizer.state_dict()["state"]
    assert_identical(
        list(result["optimizer"]["state"].values()), [old_state[key] for key in (0, 1, 2, 3, 2, 3, 4, 5, 6, 7)]
    )
    output = cs.open("output.pth")
    assert torch.equal(output["ema.online.blocks.2.weight"], model.blocks[1].weight)


def test_map_to_another_shape_never_zeroes_copy():
    content = build_checkpoint(ema=build_ema)
    edited = cs.open(content).map("model.head", lambda tensor: tensor[:2])
    with raises_surgery_error("ema.*is a copy"):
        edited.save("output.pth")
    result = save_and_load(cs.open(content).map("model.head", lambda tensor: tensor[:2], exclude="ema"))
    assert_identical(result["ema"], content["ema"])


def test_weight_drop_renumbers_mirror_list():
    content = build_checkpoint(shadow=lambda model: [0.99 * parameter.detach() for parameter in model.parameters()])
    result = save_and_load(cs.open(content).drop(["model.body.1", "shadow.{2,3}"]))
    assert_identical(result["shadow"], content["shadow"][:2] + content["shadow"][4:])


def build_state_list(parameters):
    return [
        {"first": 0.3 * torch.randn_like(tensor), "second": torch.rand_like(tensor), "step": 8} for tensor in parameters
    ]


def test_first_moment_with_sibling_second_moment_is_classified_as_state():
    model = build_net()
    solver = {"state": build_state_list(model.parameters()), "rates": [{"lr": 0.1}]}
    edited = cs.open({"model": model.state_dict(), "solver": solver}).pick("model.head", [2, 0])
    assert torch.equal(save_and_load(edited)["solver"]["state"][7]["first"], solver["state"][7]["first"][[2, 0]])
    assert list(save_and_load(edited, weights_only=True)) == ["model"]
    edited = edited.drop("model.body.1")
    assert list(save_and_load(parse_steps(capture_error_message(edited.save, "refused.pth"))[0](edited))) == ["model"]


def test_partial_state_list_skips_cast_and_raises_if_ambiguous():
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Linear(16, 5))
    content = {"model": model.state_dict(), "solver": {"state": build_state_list(model[1:].parameters())}}
    assert_identical(save_and_load(cs.open(content).cast("bf16"))["solver"], content["solver"])
    with raises_surgery_error("is state for the edited weights"):
        cs.open(content).pick("model.0", "15..0").save("refused.pth")


def test_lagging_average_is_not_classified_as_independent():
    model = build_net()
    initial = copy_state_dict(model)
    for parameter in model.parameters():
        parameter.data += 4 * torch.randn_like(parameter)
    with raises_surgery_error("may depend on them"):
        cs.open({"model": model.state_dict(), "ema": initial}).pick("model.head", [2, 0]).save("output.pth")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("mode", ["follow", "reset"])
def test_reset_optimizer_state_in_dcp_loads_into_initialized_optimizer(mode):
    content = build_checkpoint()
    dcp.save(content, checkpoint_id="run")
    cs.open("run").reinit("model.head", init=0).save("run", overwrite=True, optimizer=mode)
    dcp.load(content, checkpoint_id="run")
    assert not content["optimizer"]["state"][7]["exp_avg"].any()
    assert content["optimizer"]["state"][0]["exp_avg"].any() == (mode == "follow")


def test_in_place_edit_with_sibling_optimizer_file_raises_with_valid_advice():
    content = build_checkpoint()
    torch.save(content["model"], "model.ckpt")
    torch.save(content["optimizer"], "optimizer.ckpt")
    cs.open("model.ckpt").scale("head", 2).save("model.ckpt", overwrite=True)
    edited = cs.open("model.ckpt").pick("head", [2, 0])
    edited.save("elsewhere.ckpt")
    edited.save(
        "model.ckpt", overwrite=True, **parse_options(capture_error_message(edited.save, "model.ckpt", overwrite=True))
    )
    os.renames("optimizer.ckpt", "old/optimizer.ckpt")
    cs.open("model.ckpt").pick("head", [1]).save("model.ckpt", overwrite=True)
    assert torch.equal(torch.load("model.ckpt")["head.bias"], 2 * content["model"]["head.bias"][:1])


@pytest.mark.parametrize("input_path", ["run/model.ckpt", "original.ckpt"])
def test_in_place_layer_reorder_raises_with_sibling_optimizer_file(input_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    os.mkdir("run")
    for path in ("run/model.ckpt", "original.ckpt"):
        torch.save(model.state_dict(prefix="blocks."), path)
    torch.save(optimizer.state_dict(), "run/optimizer.ckpt")
    with raises_surgery_error("optimizer.ckpt, in the same directory as run/model.ckpt"):
        cs.open(input_path).layers("blocks", [1, 0]).save("run/model.ckpt", overwrite=True)


def test_master_weights_are_not_cast_by_default():
    model = build_net()
    masters = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    checkpoint = cs.open({"model": model.bfloat16().state_dict(), "wide": masters})
    result = save_and_load(checkpoint.cast("fp16"))
    assert result["model"]["head.bias"].dtype is torch.float16
    assert_identical(result["wide"], masters)
    assert torch.equal(
        save_and_load(checkpoint.pick("*.head", [2, 0]))["wide"]["head.bias"], masters["head.bias"][[2, 0]]
    )


def test_module_vector_with_layer_element_count_is_classified_as_weight():
    model = nn.ModuleDict({"fc": nn.Linear(3, 4)})
    model.frequencies = nn.Parameter(torch.rand(16))
    result = save_and_load(cs.open(model.state_dict()).pick("fc", [1, 0]).cast("bf16"), weights_only=True)
    assert result["frequencies"].dtype is torch.bfloat16
