"""`set` on paths inside pickled objects, and inside the other files of a directory."""

import argparse
import collections
import enum
import json
import pathlib
from dataclasses import replace

import pytest
import torch
from advice_parsing import capture_error_message, parse_options
from helpers import build_tiny_model, build_tiny_pipeline, raises_surgery_error, run_trainer
from torch import nn

import ckptsurgeon as cs
from ckptsurgeon.formats.pickles import containers

Size = collections.namedtuple("Size", "height width")


class Mode(enum.Enum):
    FAST = 1


class Settings:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class AttributeDict(dict):
    """Stores each key as an item and as an attribute, as EasyDict does."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class SlotSettings:
    __slots__ = ("rate",)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(0.5))
        self.head = nn.Linear(4, 3)
        self.nc = 3
        self.names = {0: "cat", 1: "dog", 2: "fox"}
        self.stride = torch.ones(1)
        self.config = self.head.config = Settings(threshold=0.5, mode=Mode.FAST, size=Size(1, 2))
        self.head.owner = [self]


def load_output(checkpoint):
    checkpoint.save("output.pt", overwrite=True)
    return torch.load("output.pt", weights_only=False)


def open_saved(content):
    torch.save(content, "input.pt")
    return cs.open("input.pt")


@pytest.fixture
def omegaconf_checkpoint():
    omegaconf = pytest.importorskip("omegaconf")
    content = {"model": {"path": "/old", "sizes": [1, 2]}, "alias": "${model.path}", "task": {"path": "/task"}}
    return open_saved({"cfg": omegaconf.OmegaConf.create(content), "weight": torch.ones(2)})


def test_set_in_omegaconf_updates_values_and_interpolations(omegaconf_checkpoint):
    edited = omegaconf_checkpoint.set("cfg.model.path", "/new").set("cfg.model.sizes", [3, 4])
    output = load_output(edited.set("cfg.model.sizes.1", 5))
    assert list(output) == ["cfg", "weight"]
    assert output["cfg"].model == {"path": "/new", "sizes": [3, 5]}
    assert output["cfg"].alias == "/new"
    assert cs.diff("input.pt", "output.pt").changed == ["cfg"]
    assert load_output(omegaconf_checkpoint)["cfg"].alias == "/old"


def test_set_matches_pattern_inside_omegaconf(omegaconf_checkpoint):
    config = load_output(omegaconf_checkpoint.set("cfg.*.path", "/new").rename("cfg", "config"))["config"]
    assert config.model.path == config.task.path == "/new"


def test_set_in_duplicate_preserves_original(omegaconf_checkpoint):
    output = load_output(omegaconf_checkpoint.nest("a").duplicate("a", "b").set("b.cfg.model.path", "/new"))
    assert (output["a"]["cfg"].alias, output["b"]["cfg"].alias) == ("/old", "/new")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cfg.model.depth", 1, "has no member depth"),
        ("cfg.encoder.depth", 1, "has no member encoder.depth"),
        ("cfg.model.sizes", [1], "must have the items"),
        ("cfg.model.path", [1], "must have the same structure"),
        ("cfg.model.path.a.b", 1, "has no member a.b"),
        ("weight.a.b", 1, "contains tensors"),
    ],
)
def test_set_rejects_changes_requiring_class_code(omegaconf_checkpoint, name, value, message):
    with raises_surgery_error(message):
        omegaconf_checkpoint.set(name, value, new=True)


def test_set_on_pickled_model_composes_with_tensor_edits():
    edited = open_saved({"model": Detector()}).set("model.names.0", "bird").pick("model.head", [0, 1])
    edited = edited.set("model.nc", 2).set("model.head.out_features", 2).set("model.body.1.p", 0.25)
    model = load_output(edited.cast("fp16"))["model"]
    assert (model.nc, model.head.out_features, len(model.head.weight)) == (2, 2, 2)
    assert (model.names[0], model.body[1].p) == ("bird", 0.25)
    assert model.head.owner[0] is model


def test_set_preserves_object_sharing_and_copies_shared_tuple():
    edited = open_saved(Detector()).set("config.threshold", 0.75).set("config.size.1", 7).set("body.0.stride.0", 2)
    model = load_output(edited)
    assert model.head.config is model.config
    assert (model.config.threshold, model.config.size.width) == (0.75, 7)
    assert (model.body[0].stride, model.body[0].dilation) == ((2, 1), (1, 1))
    assert model.head.owner[0] is model


def test_set_converts_json_keys_for_integer_keyed_dict():
    model = load_output(open_saved(Detector()).set("names", {"0": "a"}).set("names.1", "b"))
    assert model.names == {0: "a", 1: "b"}


def test_set_resolves_reference_to_named_container():
    model = Detector()
    model.args = argparse.Namespace(lr=0.1, epochs=1)
    output = load_output(
        open_saved({"model": model, "args": model.args}).set("model.args.lr", 0.5).set("args.epochs", 2)
    )
    assert output["model"].args is output["args"]
    assert vars(output["args"]) == {"lr": 0.5, "epochs": 2}


def test_set_updates_both_item_and_attribute():
    content = {"args": AttributeDict(lr=0.1, epochs=1), "settings": Settings(args=AttributeDict(lr=0.1))}
    output = load_output(open_saved(content).set("args.lr", 0.5).set("settings.args.lr", 0.5))
    for args in (output["args"], output["settings"].args):
        assert args.lr == args["lr"] == 0.5


def test_set_updates_attribute_of_root_object():
    settings = SlotSettings()
    settings.rate = 0.1
    assert load_output(open_saved(settings).set("rate", 0.5)).rate == 0.5


@pytest.mark.parametrize("name", ["label", "config.mode"])
def test_set_requires_new_option_to_add_attribute_or_replace_object(name):
    checkpoint = open_saved(Detector())
    model = load_output(
        checkpoint.set(name, "text", **parse_options(capture_error_message(checkpoint.set, name, "text")))
    )
    assert (model.label if name == "label" else model.config.mode) == "text"


def test_set_requires_new_option_for_missing_parent():
    checkpoint = open_saved({"epoch": 1})
    edited = checkpoint.set("cfg.depth", 2, **parse_options(capture_error_message(checkpoint.set, "cfg.depth", 2)))
    assert load_output(edited) == {"epoch": 1, "cfg.depth": 2}


def test_set_rejects_tensor_attribute():
    with raises_surgery_error("contains tensors"):
        open_saved(Detector()).set("stride", 2, new=True)


@pytest.mark.parametrize(("path", "save_options"), [("a.safetensors", {}), ("a/", {}), ("a/", {"format": "dcp"})])
def test_save_rejects_output_without_assigned_attribute(path, save_options):
    with raises_surgery_error("set for nc would not be in"):
        open_saved(Detector()).set("nc", 2).save(path, **save_options)


def test_read_back_detects_assignment_lost_by_writer(monkeypatch):
    monkeypatch.setattr(containers, "_copy_with_state", lambda node, state: replace(node))
    with raises_surgery_error("set for args.lr would not be in"):
        load_output(open_saved({"args": argparse.Namespace(lr=0.1, epochs=1)}).set("args.lr", 0.5))


def test_later_steps_override_or_drop_assignment():
    checkpoint = open_saved({"a": {"b": 1, "c": 2}, "a.b": 3, "d": [1, 2]})
    edited = checkpoint.set("a.c", 5).set("d.0", 5).set("d", [7]).set("a.b", 4).set("a.b~1", 6).drop("a.c")
    assert load_output(edited) == {"a": {"b": 4}, "a.b": 6, "d": [7]}


def test_set_in_trainer_directory_produces_resumable_checkpoint():
    run_trainer(build_tiny_model("llama"))
    edited = cs.open("run/checkpoint-3").set("optimizer.param_groups.*.lr", 0.125).set("scheduler.base_lrs.*", 0.25)
    edited = edited.set("optimizer.param_groups.*.eps", 0.5).set("training_args.seed", 7)
    edited.resize("{lm_head,model.embed_tokens}", 110).set("config.vocab_size", 110).save("edited/")
    groups = torch.load("edited/optimizer.pt")["param_groups"]
    assert [(group["lr"], group["eps"]) for group in groups] == [(0.125, 0.5)] * 2
    assert torch.load("edited/scheduler.pt")["base_lrs"] == [0.25] * 2
    assert torch.load("edited/training_args.bin", weights_only=False).seed == 7
    assert (
        run_trainer(build_tiny_model("llama", vocab_size=110), 4, resume="edited")["lm_head.weight"]["exp_avg"].shape[0]
        == 110
    )

    cs.open("edited").set("optimizer.param_groups.0.lr", 0.75).save("edited", overwrite=True)
    assert torch.load("edited/optimizer.pt")["param_groups"][0]["lr"] == 0.75
    with raises_surgery_error(r"Did you mean optimizer.param_groups.\{0..1\}.lr"):
        cs.open("edited").set("optimizer.lr", 0.5)
    with raises_surgery_error("was set in optimizer.pt, which"):
        cs.open("edited").set("optimizer.param_groups.0.lr", 0.5).save("weights/", weights_only=True)


def test_set_updates_generation_config(run):
    transformers = pytest.importorskip("transformers")
    build_tiny_model("gpt2").save_pretrained("a")
    run("apply -e 'set generation_config.do_sample true' -e 'set generation_config.temperature 0.5' a --in-place")
    assert transformers.AutoModelForCausalLM.from_pretrained("a").generation_config.temperature == 0.5
    with raises_surgery_error("was set in generation_config.json, which"):
        cs.open("a").set("generation_config.top_k", 5).save("b.safetensors")

    pathlib.Path("a/generation_config.json").unlink()
    assert "from_model_config" in capture_error_message(cs.open("a").set, "generation_config.top_k", 5)
    transformers.GenerationConfig.from_model_config(transformers.AutoConfig.from_pretrained("a")).save_pretrained("a")
    cs.open("a").set("generation_config.top_k", 5).save("b/")
    assert json.loads(pathlib.Path("b/generation_config.json").read_text())["top_k"] == 5


@pytest.mark.filterwarnings("ignore:The configuration file of this scheduler")
def test_set_updates_pipeline_scheduler_config(run):
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("a")
    run("set config.scheduler.prediction_type v_prediction a -o b/")
    output = type(pipeline).from_pretrained("b", tokenizer=None)
    assert output.scheduler.config.prediction_type == "v_prediction"
    assert "Did you mean prediction_type" in run("set config.scheduler.prediction_typ x a -o c/", code=1).stderr
