import copy
import os
from collections import OrderedDict

import pytest
import torch
from helpers import assert_identical, build_net, raises_surgery_error, save_with_optimizer, train_model
from torch import nn

import ckptsurgeon as cs


def save_checkpoint(kind=torch.optim.Adam, path="a.pth", model=None, steps=2, **options):
    model = model or build_net()
    optimizer = kind(model.parameters(), **options)
    torch.save({"model": train_model(model, optimizer, steps).state_dict(), "optimizer": optimizer.state_dict()}, path)
    return torch.load(path)


def load_optimizer_state(path="b.pth"):
    return torch.load(path)["optimizer"]["state"]


def resume_training(model, kind=torch.optim.Adam, **options):
    optimizer = kind(model.parameters(), **options)
    content = torch.load("b.pth")
    model.load_state_dict(content["model"])
    optimizer.load_state_dict(content["optimizer"])
    return train_model(model, optimizer)


@pytest.mark.parametrize(
    "line", ["cast fp16 a.pth", "cast bf16 --only '*' a.pth", "merge c.pth --weight -0.5 a.pth", "average a.pth c.pth"]
)
def test_value_edits_skip_optimizer_state(run, line):
    before = save_checkpoint()
    save_checkpoint(path="c.pth", steps=30)
    assert "training state" in run(f"{line} -o b.pth").stdout
    assert_identical(torch.load("b.pth")["optimizer"], before["optimizer"])
    assert not torch.equal(torch.load("b.pth")["model"]["head.weight"].float(), before["model"]["head.weight"])


@pytest.mark.parametrize("selector", ["optimizer", "is:optimizer", "'*.exp_avg'", "'{model,optimizer}'", "re:exp_avg"])
def test_cast_of_selected_state_skips_step_counts(run, selector):
    save_checkpoint()
    run(f"apply -e \"cast bf16 --only {selector}\" -e 'resize model.head 5' a.pth -o b.pth")
    assert (load_optimizer_state()[7]["exp_avg"].dtype, load_optimizer_state()[7]["exp_avg"].shape) == (
        torch.bfloat16,
        (5,),
    )
    assert load_optimizer_state()[7]["step"].dtype is torch.float32


def test_role_selectors_match_buffers_and_optimizer(run):
    save_checkpoint()
    torch.save(build_net(), "pickled.pth")
    buffers = ["body.1.running_mean", "body.1.running_var", "body.1.num_batches_tracked"]
    assert list(cs.open("a.pth").keep("is:buffer")) == [f"model.{name}" for name in buffers]
    model = nn.Linear(2, 2)
    model.register_buffer("grid", torch.ones(2))
    torch.save(model, "pickled.pth")
    assert list(cs.open(model).keep("is:buffer")) == list(cs.open("pickled.pth").keep("is:buffer")) == ["grid"]
    run("drop is:optimizer a.pth -o b.pth")
    run("convert --weights-only a.pth -o c.pth")
    assert list(torch.load("b.pth")) == list(torch.load("c.pth")) == ["model"]
    assert "matches nothing" in run("drop is:optimizer b.pth -o d.pth", code=1).stderr


def test_optimizer_option_resets_or_keeps_state(run):
    before = save_checkpoint()["optimizer"]
    run("drop model.head a.pth -o b.pth --optimizer keep")
    assert_identical(torch.load("b.pth")["optimizer"], before)
    run("drop model.head a.pth -o b.pth --optimizer reset --overwrite")
    assert torch.load("b.pth")["optimizer"] == {
        "state": {},
        "param_groups": [before["param_groups"][0] | {"params": [*range(6)]}],
    }
    resume_training(build_net()[:2])
    with raises_surgery_error("Invalid optimizer mode 'rest'"):
        cs.open("a.pth").save("c.pth", optimizer="rest")


def test_ambiguous_optimizer_raises_with_valid_advice(run):
    save_with_optimizer()  # two groups of the same shapes
    error = run("resize model.1 6 a.pth -o b.pth", code=1).stderr
    assert "the optimizer parameter for model.1.weight cannot be identified" in error and not os.path.exists("b.pth")
    assert "--optimizer reset" in error and "`drop optimizer`" in error
    run("resize model.1 6 a.pth -o b.pth --optimizer reset")
    assert load_optimizer_state() == {}
    assert "--optimizer reset" not in run("drop model.1 a.pth -o c.pth", code=1).stderr  # the groups would be open
    run("resize model 6 a.pth -o c.pth")  # alike for both, so it does not matter
    assert [len(value["exp_avg"]) for value in load_optimizer_state("c.pth").values()] == [6] * 4


def test_optimizer_edited_by_name_is_not_propagated(run):
    save_checkpoint()
    steps = "-e 'resize model.head 5' -e \"resize 'optimizer.state.{6,7}.exp_avg*' 5 --fill 1\""
    assert "by name" in run(f"apply {steps} a.pth -o b.pth").stdout
    assert load_optimizer_state()[7]["exp_avg"][3:].tolist() == [1, 1]
    run(
        "apply -e 'resize model.head 5' -e 'set optimizer.param_groups.0.lr 0.5' -e 'rename optimizer o' a.pth -o c.pth"
    )
    assert torch.load("c.pth")["o"]["state"][7]["exp_avg"][3:].tolist() == [0, 0]


def test_copy_of_optimizer_includes_step_counts():
    save_checkpoint()
    other = save_checkpoint(path="c.pth", steps=5)
    cs.open("a.pth").copy_from("c.pth", only=["model", "optimizer"]).save("b.pth")
    assert_identical(load_optimizer_state(), other["optimizer"]["state"])


def test_value_method_returns_propagated_optimizer_state():
    save_checkpoint()
    assert cs.open("a.pth").resize("model.head", 5).value("optimizer")["state"][7]["exp_avg"].shape == (5,)


def test_two_optimizers_and_ema_are_edited_separately():
    generator = build_net()
    critic = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 1))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    content = {"G": train_model(generator, optimizers[0]).state_dict(), "G_ema": copy.deepcopy(generator.state_dict())}
    content |= {
        "D": train_model(critic, optimizers[1]).state_dict(),
        "opt": [value.state_dict() for value in optimizers],
    }
    cs.open(content).resize("{G,G_ema}.head", 5).drop("D.1").save("b.pth")
    first, second = torch.load("b.pth")["opt"]
    assert first["state"][6]["exp_avg"].shape == (5, 8) and list(second["state"]) == [0, 1]
    cs.open(content).drop("G").rename("G_ema", "G").save("c.pth")  # to go on from the average
    assert_identical(torch.load("c.pth")["opt"], content["opt"])


def test_swapping_weight_names_swaps_optimizer_state():
    before = save_checkpoint(model=nn.Sequential(OrderedDict(a=nn.Linear(4, 4), b=nn.Linear(4, 4))))["optimizer"][
        "state"
    ]
    cs.open("a.pth").rename("model.a", "model.c").rename("model.b", "model.a").rename("model.c", "model.b").save(
        "b.pth"
    )
    assert_identical([load_optimizer_state()[index] for index in range(4)], [before[index] for index in (2, 3, 0, 1)])
    cs.open("b.pth").drop("model.a").save("c.pth")  # the file's order has followed too
    assert_identical(load_optimizer_state("c.pth"), {index: before[index] for index in (0, 1)})


def test_tied_weights_map_to_one_optimizer_parameter():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 4, bias=False))
    model[3].weight = model[0].weight
    before = save_checkpoint(model=model)["optimizer"]["state"]
    cs.open("a.pth").drop("model.0").save("b.pth")
    assert_identical(list(load_optimizer_state().values()), [before[index] for index in (1, 2, 3, 4, 0)])


def test_concat_requires_optimizer_state_for_all_inputs():
    model = nn.Sequential(OrderedDict(q=nn.Linear(4, 4), k=nn.Linear(4, 4)))
    before = save_checkpoint(model=model)["optimizer"]["state"]
    cs.open("a.pth").concat("model.{q,k}", "model.qk").save("b.pth")
    assert torch.equal(load_optimizer_state()[1]["exp_avg"], torch.cat([before[1]["exp_avg"], before[3]["exp_avg"]]))
    with raises_surgery_error("inputs of model.qk.weight have different optimizer state keys"):
        cs.open("a.pth").reinit("model.q", init=0).concat("model.{q,k}", "model.qk").save("c.pth")


def test_name_alignment_handles_wrapper_prefix_and_renamed_model():
    model = build_net()
    optimizer = torch.optim.Adam(nn.DataParallel(model).named_parameters())
    content = {"model": train_model(model, optimizer).state_dict(), "optimizer": optimizer.state_dict()}
    report = cs.open(content).rename("model", "net").rename("net.head", "net.fc").drop("net.body.3").save("b.pth")
    assert "matched by name" in str(report)
    assert torch.load("b.pth")["optimizer"]["param_groups"][0]["param_names"][3:] == [
        "module.body.1.bias",
        "module.fc.weight",
        "module.fc.bias",
    ]


def test_named_state_is_edited_once_by_matching_pattern():
    from torch.distributed.checkpoint import save
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    train_model(model, optimizer)
    with pytest.warns(UserWarning, match="single process"):
        save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="dcp")
    cs.open("dcp").resize("*.head", 5).rename("*.head", "*.fc").drop("*.body.3").save("b.pth")
    edited = nn.Sequential(OrderedDict(body=model.body[:3], fc=nn.Linear(8, 5)))
    content = torch.load("b.pth")
    resumed = torch.optim.Adam(edited.parameters())
    set_state_dict(edited, resumed, model_state_dict=content["model"], optim_state_dict=content["optim"])
    assert resumed.state[edited.fc.bias]["exp_avg"].tolist() == [
        *optimizer.state[model.head.bias]["exp_avg"].tolist(),
        0,
        0,
    ]


@pytest.mark.parametrize("kind", ["Adafactor", "8-bit"])
def test_compressed_state_is_removed_or_reset_but_not_reshaped(kind):
    if kind == "8-bit":
        kind = pytest.importorskip("bitsandbytes").optim.AdamW8bit
        options = {"min_8bit_size": 16}
    else:
        kind = torch.optim.Adafactor
        options = {}
    before = save_checkpoint(kind, **options)["optimizer"]["state"]
    with raises_surgery_error("factored or quantized"):
        cs.open("a.pth").resize("model.head", 5).save("b.pth")
    cs.open("a.pth").drop("model.body.1").reinit("model.head", init=0.1).save("b.pth")
    assert_identical(load_optimizer_state(), {new: before[old] for new, old in enumerate((0, 1, 4, 5))})
    model = build_net()
    model.body[1] = nn.Identity()
    resume_training(model, kind, **options)


def test_edit_produces_valid_rprop_fused_sgd_and_lbfgs_state():
    save_checkpoint(torch.optim.Rprop, lr=0.25)
    cs.open("a.pth").resize("model.head", 4).save("b.pth")
    assert load_optimizer_state()[7]["step_size"][3] == 0.25  # a step size of 0 would never grow

    save_checkpoint(torch.optim.SGD, momentum=0.9, fused=True)
    cs.open("a.pth").reinit("model.head", init=0).save("b.pth", overwrite=True)
    assert not load_optimizer_state()[7]["momentum_buffer"].any()
    resume_training(build_net(), torch.optim.SGD, momentum=0.9, fused=True)

    model = build_net()
    optimizer = torch.optim.LBFGS(model.parameters())

    def compute_loss():
        loss = model(torch.ones(8, 4)).sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    cs.open(content).resize("model.head", 4).save("b.pth", overwrite=True)
    assert load_optimizer_state() == {}


def test_value_edit_updates_master_copy():
    content = save_checkpoint()
    for parameter_state, name in zip(
        content["optimizer"]["state"].values(), dict(build_net().named_parameters()), strict=True
    ):
        parameter_state["master_param"] = content["model"][name].double()
    cs.open(content).resize("model.head", 4, fill=7).save("b.pth")
    assert load_optimizer_state()[7]["master_param"].tolist() == [*content["model"]["head.bias"].tolist(), 7]
    cs.open(content).merge({"model": build_net().state_dict()}).save("c.pth")
    assert torch.equal(
        load_optimizer_state("c.pth")[7]["master_param"], torch.load("c.pth")["model"]["head.bias"].double()
    )


def test_pickled_optimizer_raises_on_shape_edit():
    model = build_net()
    optimizer = torch.optim.Adam(model.parameters())
    torch.save({"model": train_model(model, optimizer), "optimizer": optimizer}, "a.pth")
    with raises_surgery_error("Cannot apply this edit.*weights_only"):
        cs.open("a.pth").resize("model.head", 5).save("b.pth")
    cs.open("a.pth").resize("model.head", 5).save("b.pth", weights_only=True)
    assert list(torch.load("b.pth", weights_only=False)) == ["model"]
    assert torch.load("b.pth", weights_only=False)["model"].head.bias.shape == (5,)


def test_partial_restore_recovers_optimizer_state():
    first = save_checkpoint()
    cs.open("a.pth").snapshot("early")
    later = save_checkpoint(steps=5)
    cs.open("a.pth").restore("early", only="model.head").save("b.pth")
    assert_identical(
        load_optimizer_state(),
        later["optimizer"]["state"] | {index: first["optimizer"]["state"][index] for index in (6, 7)},
    )
    cs.open("a.pth").restore("early", strength=0.5).save("c.pth")
    assert_identical(load_optimizer_state("c.pth"), later["optimizer"]["state"])
    cs.open("a.pth").drop("model.head").restore("early").save("d.pth")
    assert_identical(torch.load("d.pth"), first)


def test_legacy_file_optimizer_is_propagated(corpus, run):
    path = corpus / "more/cgcnn_optimizer.pth.tar"
    before = cs.open(path).value("optimizer")
    steps = "-e 'drop state_dict.convs.1' -e 'renumber state_dict.convs' -e 'resize state_dict.fc_out 3'"
    run(f"apply {steps} {path} -o b.pth")
    after = cs.open("b.pth")
    weights = [nn.Parameter(tensor) for name, tensor in after.extract("state_dict").items() if "running" not in name]
    optimizer = torch.optim.SGD(weights, momentum=0.9)
    optimizer.load_state_dict(after.value("optimizer"))
    old = [before["state"][key]["momentum_buffer"] for key in before["param_groups"][0]["params"]]
    new = [optimizer.state[weight]["momentum_buffer"] for weight in weights]
    assert_identical(
        new, old[:8] + old[14:-2] + [torch.cat([value, value.new_zeros(2, *value.shape[1:])]) for value in old[-2:]]
    )


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_edited_checkpoint(run):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, classes):
            super().__init__()
            self.net = build_net(classes)

        def on_train_start(self):
            self.restored_state = copy.deepcopy(self.trainer.optimizers[0].state_dict()["state"])

        def training_step(self, batch):
            loss = self.net(batch).square().mean() + 1e6
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def fit(module, epochs, path=None):
        checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(".", "a", monitor="loss")
        trainer = lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            logger=False,
            callbacks=[checkpoint_callback],
            enable_progress_bar=False,
        )
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(16, 4), 8), ckpt_path=path)
        return module

    fit(Module(3), 1)
    before = torch.load("a.ckpt")["optimizer_states"][0]["state"]
    run(
        "apply -e 'resize state_dict.net.head 5' -e 'reinit --init state_dict.net.body.0 0.1' "
        "-e 'cast fp16' a.ckpt -o b.ckpt"
    )
    restored_state = fit(Module(5), 2, "b.ckpt").restored_state
    assert 0 not in restored_state and restored_state[7]["exp_avg"].tolist() == [*before[7]["exp_avg"].tolist(), 0, 0]
    assert_identical(restored_state[4], before[4])


def test_trained_module_named_like_copy_is_not_ignored():
    model = nn.Sequential(OrderedDict(source_fc=nn.Linear(4, 4), target_fc=nn.Linear(4, 4)))
    optimizer = torch.optim.Adam(model.target_fc.parameters())
    train_model(model, optimizer)
    with raises_surgery_error("cannot be identified"):
        cs.open({"model": model.state_dict(), "optimizer": optimizer.state_dict()}).drop("model.source_fc").save(
            "b.pth"
        )
    with raises_surgery_error("shapes do not match the weights"):
        cs.open({"best": build_net().state_dict(), "optimizer": optimizer.state_dict()}).resize("best.head", 5).save(
            "b.pth"
        )


@pytest.mark.parametrize("through_a_snapshot", [False, True])
def test_state_retains_channels_last_strides(through_a_snapshot):
    conv = nn.Conv2d(4, 3, 3).to(memory_format=torch.channels_last)
    conv(torch.randn(1, 4, 5, 5)).sum().backward()
    optimizer = torch.optim.AdamW(conv.parameters(), fused=True)
    optimizer.step()
    torch.save({"model": conv.state_dict(), "optimizer": optimizer.state_dict()}, "a.pth")
    checkpoint = cs.open("a.pth")
    checkpoint.snapshot("s")
    (checkpoint.restore("s") if through_a_snapshot else checkpoint).pick("model", [2, 0]).save("b.pth")
    assert load_optimizer_state()[0]["exp_avg"].stride() == conv.weight.stride()
    assert torch.equal(load_optimizer_state()[0]["exp_avg"], optimizer.state[conv.weight]["exp_avg"][[2, 0]])


@pytest.mark.parametrize("selector", ["*.1.*", "*.1", r"re:\.1\."])
def test_layer_pattern_does_not_match_state_index(selector):
    before = save_checkpoint()["optimizer"]["state"]
    cs.open("a.pth").drop(selector).save("b.pth")
    assert_identical(list(load_optimizer_state().values()), [before[index] for index in (0, 1, 4, 5, 6, 7)])


def test_optimizer_aligns_with_ema_renamed_to_model():
    content = save_checkpoint()
    cs.open(content | {"ema": build_net().state_dict()}).drop("model").rename("ema", "model").resize(
        "model.head", 5
    ).save("b.pth")
    assert load_optimizer_state()[7]["exp_avg"].shape == (5,)
    resume_training(build_net(5))


@pytest.mark.parametrize("mode", ["follow", "reset"])
def test_named_state_reset_retains_all_keys(mode):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = build_net()
    optimizer = torch.optim.NAdam(model.parameters())
    train_model(model, optimizer)
    content = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    cs.open(content).reinit("model.head", init=0).save("b.pth", optimizer=mode)
    content = torch.load("b.pth")
    set_state_dict(model, optimizer, model_state_dict=content["model"], optim_state_dict=content["optim"])
    assert {key: tensor.sum().item() for key, tensor in optimizer.state[model.head.bias].items()} == {
        "step": 0, "mu_product": 1, "exp_avg": 0, "exp_avg_sq": 0,
    }  # fmt: skip
    assert optimizer.state[model.body[0].bias]["step"] == (2 if mode == "follow" else 0)


def test_state_dict_order_does_not_resolve_ambiguity():
    encoder = nn.Linear(4, 4)
    decoder = nn.Linear(4, 4)
    both = nn.Sequential(encoder, decoder)
    optimizer = torch.optim.Adam(both.parameters())
    train_model(both, optimizer)
    content = {"decoder": decoder.state_dict(), "encoder": encoder.state_dict(), "optimizer": optimizer.state_dict()}
    with raises_surgery_error("more than one way"):
        cs.open(content).reinit("decoder", init=0).save("b.pth")
    cs.open(content).resize("*.bias", 5).save("b.pth")  # alike for both
    assert [len(load_optimizer_state()[index]["exp_avg"]) for index in range(4)] == [4, 5, 4, 5]


def test_optimizer_aligns_with_similarly_named_model():
    content = {}
    for name in ("actor", "critic"):
        content |= dict(zip((name, f"{name}_optimizer"), save_checkpoint().values(), strict=True))
    cs.open(content | {"critic_target": build_net().state_dict()}).reinit("critic", init=0).save("b.pth")
    assert [len(torch.load("b.pth")[f"{name}_optimizer"]["state"]) for name in ("actor", "critic")] == [8, 0]
    cs.open(content).keep("{actor,actor_optimizer}").save("c.pth")
    assert_identical(torch.load("c.pth")["actor_optimizer"], content["actor_optimizer"])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("callback", ["WeightAveraging", "StochasticWeightAveraging"])
def test_shape_edit_propagates_to_lightning_averaged_weights(callback):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, classes):
            super().__init__()
            self.head = nn.Linear(4, classes)

        def training_step(self, batch):
            return self.head(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    def fit(classes, epochs, path=None):
        options = {"swa_lrs": 0.1, "swa_epoch_start": 1} if "Stochastic" in callback else {}
        averaging = getattr(lightning.pytorch.callbacks, callback)(**options)
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", logger=False, callbacks=[averaging])
        trainer.fit(
            Module(classes), torch.utils.data.DataLoader(torch.randn(16, 4), 8), ckpt_path=path, weights_only=False
        )
        return trainer

    path = fit(3, 2).checkpoint_callback.best_model_path
    with raises_surgery_error("would keep its old values"):
        cs.open(path).scale("state_dict.head", 0).save("b.ckpt")
    cs.open(path).resize("state_dict.head", 4).save("c.ckpt")
    cs.open(path).resize("*.head", 5).scale("*.head", 0.5).save("b.ckpt")
    assert fit(5, 3, "b.ckpt").global_step == 6
    assert fit(4, 3, "c.ckpt").global_step == 6
