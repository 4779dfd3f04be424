"""Applies the advice of `load`, `reinit` and the manager. Adapters, constructors and rows are tested elsewhere."""

import pytest
import torch
from advice_parsing import (
    apply_suggested_steps,
    capture_error_message,
    parse_option_alternatives,
    parse_options,
    parse_steps,
)
from helpers import assert_same_tensors, build_net, build_tied_model, copy_state_dict, find_changed_names, train_model
from torch import nn

import ckptsurgeon as cs


def build_stack(depth):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))


def assert_loaded(model, source, before, names):
    assert_same_tensors(model.state_dict(), before | {name: source[name].to(before[name].dtype) for name in names})


def remove_prefixes(weights, prefixes):
    return {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}


def build_expanded_model():
    model = nn.Linear(2, 2)
    model.register_buffer("ids", torch.zeros(3).expand(2, 3))
    return model


LARGE_WEIGHT = torch.full((6, 4), 1e6)
UNLOADABLE_CASES = {  # the model, the source, and the prefixes that remain unchanged under every suggested option
    "missing": lambda: (build_net(), remove_prefixes(copy_state_dict(build_net()), "head"), "head"),
    "another rank": lambda: (build_net(), copy_state_dict(build_net()) | {"head.weight": torch.ones(24)}, "head"),
    "two values for a tie": lambda: (
        build_tied_model(),
        copy_state_dict(build_tied_model()) | {"head.weight": LARGE_WEIGHT},
        ("embed", "head"),
    ),
    "out of range": lambda: (
        build_tied_model().half(),
        remove_prefixes(copy_state_dict(build_tied_model()), "head") | {"embed.weight": LARGE_WEIGHT},
        ("embed", "head"),
    ),
    "expanded": lambda: (
        build_expanded_model(),
        copy_state_dict(build_expanded_model()) | {"ids": torch.rand(2, 3)},
        "ids",
    ),
}


@pytest.mark.parametrize("case", UNLOADABLE_CASES)
def test_load_advice_excludes_unloadable_tensors(case):
    for index in range(len(parse_option_alternatives(capture_error_message(cs.load, *UNLOADABLE_CASES[case]()[:2])))):
        model, source, unchanged_prefixes = UNLOADABLE_CASES[case]()
        before = copy_state_dict(model)
        cs.load(model, source, **parse_option_alternatives(capture_error_message(cs.load, model, source))[index])
        assert_loaded(model, source, before, remove_prefixes(before, unchanged_prefixes))


def test_load_advises_wider_dtype_for_overflow():
    model = build_tied_model().half()
    source = remove_prefixes(copy_state_dict(build_tied_model()), "head") | {"embed.weight": LARGE_WEIGHT}
    assert "model.bfloat16()" in capture_error_message(cs.load, model, source)
    cs.load(model.bfloat16(), source)
    assert torch.equal(model.head.weight, LARGE_WEIGHT.bfloat16())


def test_cast_advice_excludes_overflowing_tied_weights():
    model = build_tied_model()
    model.embed.weight.data[0] = 1e6
    message = capture_error_message(cs.open(model).cast("fp16").save, "a.pth")
    cs.open(model).cast("fp16", **parse_options(message)).save("a.pth")
    assert [tensor.dtype for tensor in torch.load("a.pth").values()] == [
        torch.float32,
        *[torch.float16] * 2,
        torch.float32,
    ]
    assert "wider" not in capture_error_message(
        cs.open({"w": torch.tensor([1e300], dtype=torch.float64)}).cast("fp16").save, "b.pth"
    )


def test_load_advice_resolves_row_count_mismatch():
    model = build_net(3)
    source = copy_state_dict(build_net(5))
    before = copy_state_dict(model)
    exclude, overlap = parse_option_alternatives(capture_error_message(cs.load, model, source))
    cs.load(model, source, **exclude)
    assert_loaded(model, source, before, remove_prefixes(before, "head"))
    message = capture_error_message(cs.load, model, source, on_mismatch="channels")
    assert parse_options(message) == exclude | overlap
    cs.load(model, source, **overlap)
    assert torch.equal(model.head.weight, source["head.weight"][:3])


@pytest.mark.parametrize(("model_shape", "source_shape"), [((), (1,)), ((1,), ())])
def test_load_accepts_single_element_of_other_rank(model_shape, source_shape):
    model = nn.ParameterDict({"scale": torch.zeros(model_shape)})
    cs.load(model, {"scale": torch.full(source_shape, 2.0)})
    assert model["scale"].shape == model_shape and model["scale"].item() == 2


def test_load_advice_renames_missing_tensors():
    trained = build_net()
    source = {name.replace("head", "fc"): tensor for name, tensor in copy_state_dict(trained).items()}
    model = build_net()
    cs.load(model, source, rename=parse_options(capture_error_message(cs.load, build_net(), source))["rename"])
    assert_same_tensors(model.state_dict(), trained.state_dict())
    with pytest.warns(cs.SurgeryWarning) as caught:
        model = build_net()
        cs.load(model, source, on_missing="skip")
    cs.load(model, source, **parse_options(str(caught[0].message)))
    assert_same_tensors(model.state_dict(), trained.state_dict())


def test_load_advice_selects_source_prefix():
    parts = {"raw": copy_state_dict(build_net()), "ema": copy_state_dict(build_net())}
    for choice in parse_option_alternatives(capture_error_message(cs.load, build_net(), parts)):
        model = build_net()
        cs.load(model, parts, **choice)
        assert_same_tensors(model.state_dict(), parts[next(iter(choice["rename"]))])
    source = cs.open({**parts["raw"], "ema": parts["ema"]})
    model = build_net()
    message = capture_error_message(cs.load, model, source)
    cs.load(model, apply_suggested_steps(source, message))
    assert_same_tensors(model.state_dict(), parts["raw"])
    cs.load(model, source, **parse_options(message))
    assert_same_tensors(model.state_dict(), parts["ema"])


def test_load_advice_selects_model_prefix():
    model = nn.ModuleDict({"a": build_stack(2), "b": build_stack(2)})
    source = build_stack(2)
    for choice in parse_option_alternatives(capture_error_message(cs.load, model, source)):
        part = choice["rename"][""]
        cs.load(model, source, only=(part), **choice)
        assert_same_tensors(model[part].state_dict(), source.state_dict())
    model = nn.ModuleDict({"a": build_stack(3), "b": build_stack(2)})
    source = build_stack(3)
    rename = parse_options(capture_error_message(cs.load, model, source, only="b"), PREFIX="b")["rename"]
    cs.load(model, source, only="b", rename=rename)
    assert_same_tensors(model["b"].state_dict(), source[:2].state_dict())


def test_load_advice_resolves_exact_name_conflict():
    parts = nn.ModuleDict({"enc": build_stack(2), "dec": build_stack(6)})
    model = nn.ModuleDict({"enc": build_stack(6)})
    message = capture_error_message(cs.load, model, parts)
    cs.load(model, parts, **parse_options(message))
    assert_same_tensors(model["enc"].state_dict(), parts["dec"].state_dict())
    cs.load(model, apply_suggested_steps(cs.open(parts), message), on_missing="skip")
    assert_same_tensors(model["enc"][:2].state_dict(), parts["enc"].state_dict())


def test_load_advice_drops_duplicate_alias():
    source = cs.open({"n.gamma": torch.ones(2), "n.module.weight": torch.zeros(2), "n.bias": torch.ones(2)})
    model = nn.ModuleDict({"n": nn.LayerNorm(2)})
    cs.reinit(model, init=7)
    (drop,) = parse_steps(capture_error_message(cs.load, model, source))
    cs.load(model, drop(source))
    assert model["n"].weight.tolist() == [1, 1]


def test_reinit_advice_excludes_partially_selected_tied_weights():
    model = build_tied_model()
    before = copy_state_dict(model)
    cs.reinit(model, ["embed", "mix"], **parse_options(capture_error_message(cs.reinit, model, ["embed", "mix"])))
    assert find_changed_names(model, before) == ["mix.weight", "mix.bias"]


def test_reinit_advice_excludes_meta_tensors_read_by_function():
    def halve_weight(module):
        if isinstance(module, nn.Linear):
            module.weight.data *= 0.5

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    before = model[0].weight.clone()
    cs.reinit(model, init=halve_weight, **parse_options(capture_error_message(cs.reinit, model, init=halve_weight)))
    assert torch.equal(model[0].weight, before / 2)


def test_reinit_advice_handles_file_tensors_outside_model():
    checkpoint = cs.open(copy_state_dict(train_model(build_net())) | {"aux.weight": torch.ones(2)})
    assert "exclude" not in capture_error_message(checkpoint.reinit, "aux", model=build_net())
    exclude = parse_options(capture_error_message(checkpoint.reinit, ["aux", "head"], model=build_net()))
    reinitialized = checkpoint.reinit(["aux", "head"], model=build_net(), **exclude)
    assert cs.diff(checkpoint, reinitialized).changed == ["head.weight", "head.bias"]
    both = cs.open({"raw": copy_state_dict(build_net()), "ema": copy_state_dict(build_net())})
    reinitialized = both.reinit(
        model=build_net(), **parse_options(capture_error_message(both.reinit, model=build_net()), PART="ema")
    )
    assert {name.partition(".")[0] for name in cs.diff(both, reinitialized).changed} == {"ema"}
    assert not checkpoint.reinit(init=parse_options(capture_error_message(checkpoint.reinit))["init"])[
        "head.weight"
    ].any()


def test_manager_advice_resumes_store():
    model = build_net()
    before = copy_state_dict(model)
    store = parse_option_alternatives(capture_error_message(cs.SnapshotManager, model, resume=True), DIRECTORY="run")[
        -1
    ]
    cs.SnapshotManager(model, resume=True, **store)
    cs.SnapshotManager(
        train_model(model), **store, **parse_options(capture_error_message(cs.SnapshotManager, model, **store))
    ).restore()
    assert_same_tensors(model.state_dict(), before)


def test_restore_advice_skips_unrecorded_tensors():
    model = build_net()
    snapshots = cs.SnapshotManager(model)
    before = copy_state_dict(model)
    snapshots.take("part", only="head")
    later = copy_state_dict(train_model(model))
    snapshots.restore("part", only="*", **parse_options(capture_error_message(snapshots.restore, "part", only="*")))
    assert_loaded(model, before, later, ["head.weight", "head.bias"])


def test_restore_advice_handles_added_param_group():
    model = build_net()
    optimizer = torch.optim.Adam(model.head.parameters())
    snapshots = cs.SnapshotManager(model, optimizer=optimizer)
    before = copy_state_dict(model)
    optimizer.add_param_group({"params": model.body.parameters()})
    train_model(model, optimizer)
    snapshots.restore(**parse_options(capture_error_message(snapshots.restore)))
    assert find_changed_names(model, before) == [] and not optimizer.state and len(optimizer.param_groups) == 2


def test_manager_suggests_also_option_for_scheduler_and_extra_parameter():
    model = build_net()
    temperature = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert "also=[...]" in capture_error_message(cs.SnapshotManager, model, optimizer=scheduler)
    with pytest.warns(cs.SurgeryWarning, match=r"also=\[...\]"):
        cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler]).restore()
    with cs.SnapshotManager(model, optimizer=optimizer, also=[scheduler, temperature]).temporary():
        temperature.grad = torch.ones(())
        optimizer.step()
        scheduler.step()
    assert temperature == 1 and scheduler.last_epoch == 0


def test_copy_advice_sets_adapter_alpha():
    peft = pytest.importorskip("peft")
    models = [peft.get_peft_model(build_stack(1), peft.LoraConfig(target_modules=["0"], lora_alpha=a)) for a in (8, 16)]
    cs.reinit(models[1], "*.lora_B", init="normal")
    cs.load(models[0], models[1], only="*.base_layer")
    for model, directory in zip(models, "ab", strict=True):
        model.save_pretrained(directory)
    apply_suggested_steps(cs.open("a"), capture_error_message(cs.open("a").copy_from, "b"), ALPHA=16).copy_from(
        "b"
    ).save("c/")
    copied = peft.PeftModel.from_pretrained(models[0].unload(), "c")
    assert torch.equal(copied(torch.eye(4)), models[1](torch.eye(4)))
