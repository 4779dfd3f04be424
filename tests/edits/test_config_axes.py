"""`pick` and `resize` of a config key. Each output is loaded by its library, and compared with the masked original."""

import json
import pathlib
import re

import numpy as np
import pytest
import torch
from advice_parsing import apply_suggested_steps, capture_error_message
from helpers import (
    ROOT,
    assert_same_tensors,
    build_tiny_model,
    build_tiny_pipeline,
    load_pretrained,
    raises_surgery_error,
    run_trainer,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import ckptsurgeon as cs

transformers = pytest.importorskip("transformers")
oracles = pytest.importorskip("axis_oracles")

GROUPED_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}


def save_model(kind, **settings):
    oracles.perturb_weights(build_tiny_model(kind, **settings)).save_pretrained("input")
    return load_model("input")


def load_model(directory="output", model_class=None):
    return oracles.load_model(model_class or transformers.AutoModelForCausalLM, directory)


def read_config(directory="output"):
    return json.loads(pathlib.Path(directory, "config.json").read_text())


def assert_equals_masked_model(model, axis, count, retained):
    with oracles.mask_units(model, axis, count, retained):
        expected = oracles.compute_logits(model)
    assert not oracles.is_close(expected, oracles.compute_logits(model))
    assert oracles.is_close(oracles.compute_logits(load_model()), expected)


def build_llava():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = transformers.LlamaConfig(**sizes, intermediate_size=56, vocab_size=96, eos_token_id=50)
    vision = transformers.CLIPVisionConfig(**sizes, intermediate_size=24, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=95)
    return oracles.perturb_weights(transformers.LlavaForConditionalGeneration(config))


def test_pick_reads_indices_from_file(run):
    model = save_model("phi3", intermediate_size=56, pad_token_id=0)
    pathlib.Path("neurons.txt").write_bytes(b'\xef\xbb\xbf# by score\r\n"7"\r\n\r\n3, 50..55\r\n')
    run("apply -e 'pick config.intermediate_size @neurons.txt' input -o output/")
    assert read_config()["intermediate_size"] == 8
    assert_equals_masked_model(model, "mlp", 56, [7, 3, *range(50, 56)])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("1\n2.5\n", "line 2: '2.5' is not"),
        ("# none", "no indices"),
        ("[[1], [2]]", "line 1"),
        ("1\n1,000\n", "line 2: '000' is not"),
        ("#REF!\n1\n", "line 1: '#REF!' is not"),
        ("2.000\n", "'2.000' is not"),
        (",0\n0,3\n1,2\n", "table of 3 rows and 2 columns"),
        ("0 1 2\n1 2 3\n", "table of 2 rows and 3 columns"),
    ],
)
def test_invalid_index_file_raises(content, problem):
    pathlib.Path("rows.txt").write_text(content)
    with raises_surgery_error(problem):
        cs.open({"bias": torch.arange(4)}).pick("bias", "@rows.txt")


def test_index_file_accepts_output_of_numpy():
    indices = np.arange(200)[::-3]
    np.savetxt("floats.txt", indices)
    pathlib.Path("wrapped.txt").write_text(str(indices[:54]))
    checkpoint = cs.open({"bias": torch.arange(200)})
    assert checkpoint.pick("bias", "@floats.txt")["bias"].tolist() == indices.tolist()
    assert checkpoint.pick("bias", "@wrapped.txt")["bias"].tolist() == indices[:54].tolist()


@settings(max_examples=20)
@given(st.lists(st.integers(-9, 8), min_size=1), st.sampled_from(["\n", " ", ",", ",\r\n"]), st.booleans())
def test_index_file_equals_index_list(indices, separator, has_brackets):
    text = separator.join(map(str, indices))
    pathlib.Path("rows.txt").write_text(f"[{text}]\n" if has_brackets else text)
    assert cs.open({"bias": torch.arange(9)}).pick("bias", "@rows.txt")["bias"].tolist() == [i % 9 for i in indices]


@pytest.mark.parametrize("as_container", [torch.tensor, lambda lists: {1: lists[1], "model.layers.0": lists[0]}])
def test_pick_takes_indices_per_layer(as_container):
    model = save_model("llama")
    indices = [[5, 1, 90], [0, 7, 8]]
    cs.open("input").pick("config.intermediate_size", as_container(indices)).save("output/")
    for layer, retained in zip(model.model.layers, indices, strict=True):
        layer.mlp.down_proj.weight.data[:, sorted(set(range(96)) - set(retained))] = 0
    assert oracles.is_close(oracles.compute_logits(load_model()), oracles.compute_logits(model))


@pytest.mark.parametrize(
    ("kind", "key", "indices", "problem"),
    [
        ("llama", "intermediate_size", [[0, 1], [0]], "one number for all layers"),
        ("llama", "intermediate_size", [[0, 1]], "do not match the 2 layers"),
        ("llama", "intermediate_size", "96", "is 96, so it has no index 96"),
        ("llama", "vocab_size", [[0], [1]], "The layers share"),
        ("llama", "intermediate", "0", "Did you mean intermediate_size"),
        ("llama", "num_hidden_layers", "0", "counts layers"),
        ("llama", "max_position_embeddings", "0", "No tensor of LlamaForCausalLM"),
        ("llama", "hidden_size", "0..31", "Cannot edit config.hidden_size"),
        ("bert", "num_attention_heads", "0", "the heads divide the hidden size"),
        ("t5", "num_heads", [[0, 1], [2, 3], [0, 1], [1, 2]], "differently in each layer"),
        ("doge", "num_attention_heads", "0", "the units affect each other"),
        ("olmo2", "num_attention_heads", "0", "a normalization spans the axis"),
        ("olmo2", "num_attention_heads", "0,0", "a normalization spans the axis"),
        ("llama", "hidden_size", "0..15,0..15", "Cannot edit config.hidden_size"),
    ],
)
def test_impossible_pick_raises(kind, key, indices, problem):
    build_tiny_model(kind).save_pretrained("input")
    with raises_surgery_error(problem):
        cs.open("input").pick(f"config.{key}", indices)


@pytest.mark.parametrize("kind", ["qwen2", "phi3"])
@pytest.mark.parametrize(
    ("key", "indices", "heads", "group_count"),
    [("num_attention_heads", "3,0", [0, 3], 2), ("num_key_value_heads", "1", [2, 3], 1)],
)
def test_pick_of_heads_updates_groups_and_head_size(kind, key, indices, heads, group_count):
    model = save_model(kind, **GROUPED_HEADS)
    cs.open("input").pick(f"config.{key}", indices).save("output/")
    config = read_config()
    assert (config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]) == (2, group_count, 16)
    assert_equals_masked_model(model, "heads", 4, heads)


@pytest.mark.parametrize(
    ("key", "indices"),
    [("intermediate_size", "0..9,0..9"), ("num_attention_heads", "2,3,2,3"), ("num_attention_heads", "0,0,1,1")],
)
def test_repeated_units_count_twice(key, indices):
    model = save_model("llama", **GROUPED_HEADS)
    cs.open("input").pick(f"config.{key}", indices).save("output/")
    columns = {"0..9,0..9": slice(10), "2,3,2,3": slice(32, 64), "0,0,1,1": slice(32)}[indices]
    for layer in model.model.layers:
        weight = (layer.mlp.down_proj if key == "intermediate_size" else layer.self_attn.o_proj).weight.data
        scales = torch.zeros(weight.shape[1])
        scales[columns] = 2
        weight *= scales
    assert oracles.is_close(oracles.compute_logits(load_model()), oracles.compute_logits(model))


def test_pick_that_splits_group_raises():
    save_model("llama", **GROUPED_HEADS)
    with raises_surgery_error("split its groups.*such as 0..1"):
        cs.open("input").pick("config.num_attention_heads", "0,1,2")


def test_permutation_of_hidden_size_keeps_outputs():
    model = save_model("llama")
    cs.open("input").pick("config.hidden_size", "63..0").save("output/")
    edited = load_model()
    assert torch.equal(edited.model.norm.weight, model.model.norm.weight.flip(0))
    assert oracles.is_close(oracles.compute_logits(edited), oracles.compute_logits(model))


def test_pick_renumbers_only_token_ids_that_earlier_steps_set():
    save_model("llama", bos_token_id=1, eos_token_id=2)
    picked = cs.open("input").set("config.eos_token_id", 5).pick("config.vocab_size", "95..0")
    picked.set("config.bos_token_id", 7).save("output/")
    model = load_model()
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id) == (7, 90)


def test_padding_token_of_roberta_must_keep_its_id():
    model = save_model("roberta", pad_token_id=3, is_decoder=True)
    with raises_surgery_error(r"pad_token_id, which is 3. Start the indices with 0\.\.3"):
        cs.open("input").pick("config.vocab_size", "1..95")
    cs.open("input").pick("config.vocab_size", "0..3,5..95").save("output/")
    logits = oracles.compute_logits(load_model(), oracles.INPUT_IDS - 1)
    assert oracles.is_close(logits[..., 4:], oracles.compute_logits(model)[..., 5:])


@pytest.mark.parametrize(
    ("kind", "key", "size"),
    [
        ("llama", "num_attention_heads", 8),
        ("phi3", "num_attention_heads", "+4"),
        ("phi3", "intermediate_size", 300),
        ("gpt2", "n_inner", 300),
        ("mixtral", "intermediate_size", "+8"),
        ("gpt_oss", "intermediate_size", "+8"),
    ],
)
def test_growth_keeps_outputs_and_new_units_learn(kind, key, size):
    model = save_model(kind, **({} if kind == "gpt2" else GROUPED_HEADS))
    cs.open("input").resize(f"config.{key}", size, seed=0).save("output/")
    grown = load_model()
    assert oracles.is_close(oracles.compute_logits(grown), oracles.compute_logits(model))

    old_shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    parameters = {name: tensor for name, tensor in grown.named_parameters() if tensor.shape != old_shapes[name]}
    optimizer = torch.optim.SGD(parameters.values(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        grown(oracles.INPUT_IDS, labels=oracles.INPUT_IDS).loss.backward()
        optimizer.step()
    assert parameters
    for name, parameter in parameters.items():
        dim = next(dim for dim, size in enumerate(parameter.shape) if size != old_shapes[name][dim])
        gradients = parameter.grad.movedim(dim, 0).reshape(parameter.shape[dim], -1)
        assert len(gradients.unique(dim=0)) == len(gradients) and gradients.any(dim=1).all(), name


def test_resize_of_labels_retains_old_classes(run):
    sizes = {"vocab_size": 96, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(**sizes, id2label=dict(enumerate("abc")))
    )
    model.save_pretrained("input")
    run("apply -e 'resize config.num_labels 5' -e 'pick config.num_labels 2,0,4' input -o output/")
    edited = load_model(model_class=type(model))
    assert edited.config.id2label == {0: "c", 1: "a", 2: "LABEL_2"}
    assert oracles.is_close(oracles.compute_logits(edited)[:, :2], oracles.compute_logits(model)[:, [2, 0]])


def test_pick_of_one_expert_lowers_active_count():
    save_model("mixtral", num_local_experts=4)
    cs.open("input").pick("config.num_experts", "2").save("output/")
    assert load_model().config.num_experts_per_tok == 1


def test_growth_of_experts_advises_copies():
    model = save_model("mixtral")
    message = capture_error_message(cs.open("input").resize, "config.num_experts", 5)
    apply_suggested_steps(cs.open("input"), message).save("output/")
    for name, tensor in load_model().model.layers[1].mlp.state_dict().items():
        assert torch.equal(tensor, model.model.layers[1].mlp.state_dict()[name][[0, 1, 0, 1, 0]])


def test_pick_of_experts_preserves_router_groups():
    groups = {"n_routed_experts": 12, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    sizes = {"moe_intermediate_size": 8, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 8}
    model = save_model("deepseek_v3", **groups, **sizes)
    with raises_surgery_error("n_group is 2"):
        cs.open("input").pick("config.num_experts", "0..7")
    cs.open("input").pick("config.num_experts", "6..9,1..4").save("output/")
    assert_equals_masked_model(model, "experts", 12, [6, 7, 8, 9, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("kind", "key", "indices"),
    [
        ("llama", "intermediate_size", [9, 4, 70]),
        ("mixtral", "intermediate_size", [9, 4, 70, 0]),
        ("mixtral", "num_experts", [3, 0]),
    ],
)
def test_pruned_trainer_checkpoint_resumes(kind, key, indices):
    before = run_trainer(build_tiny_model(kind, **({"num_local_experts": 4} if kind == "mixtral" else {})))
    cs.open("run/checkpoint-3").pick(f"config.{key}", indices).save("output/")
    after = run_trainer(load_pretrained("output"), steps=4, resume="output")
    for name, state in after.items():
        expected = before[name]["exp_avg"]
        for dim, size in enumerate(expected.shape):
            if size != state["exp_avg"].shape[dim]:
                rows = [*indices, *(96 + index for index in indices)] if size == 192 else indices
                expected = expected.index_select(dim, torch.tensor(rows))
        assert torch.equal(state["exp_avg"], expected), name


def test_documented_recipe_prunes_and_resumes():
    before = run_trainer(build_tiny_model("llama"))
    [code] = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/axes.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    arguments = transformers.TrainingArguments("resumed", max_steps=4, use_cpu=True, report_to=[], disable_tqdm=True)
    dataset = [{"input_ids": ids, "labels": ids} for ids in torch.randint(96, (32, 8))]
    namespace = {"training_arguments": arguments, "dataset": dataset}
    exec(code, namespace)
    state = namespace["trainer"].optimizer.state[namespace["model"].model.layers[1].mlp.up_proj.weight]
    old_moment = before["model.layers.1.mlp.up_proj.weight"]["exp_avg_sq"][namespace["neurons"][1]]
    assert state["step"] == 4 and (state["exp_avg_sq"] >= 0.998 * old_moment).all()


def test_quantized_experts_move_with_their_scales():
    save_model("mixtral", num_local_experts=4)
    tensors = dict(cs.open("input"))
    for number, name in enumerate(name for name in list(tensors) if ".experts." in name):
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1.0 + number)
    quantization = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    cs.open(tensors).save("fp8/", config=read_config("input") | quantization)
    cs.open("fp8").pick("config.num_experts", "3,1").save("output/")
    name = "model.layers.1.block_sparse_moe.experts.{}.w2.weight_scale_inv"
    assert cs.open("output")[name.format(0)] == tensors[name.format(3)] and name.format(2) not in cs.open("output")
    with raises_surgery_error("(?i:fp8|quantized)"):
        cs.open("fp8").pick("config.intermediate_size", "0..7")


def test_edit_reaches_mirror_and_unloaded_layer():
    state = save_model("llama").state_dict()
    extra = {name.replace("layers.1", "layers.2"): state[name] + 1 for name in state if "layers.1.mlp" in name}
    extra["model.layers.2.multi_token_norm.weight"] = torch.ones(64)
    average = {f"ema.{name}": tensor * 0.99 for name, tensor in state.items()}
    cs.open(state | extra | average).save("input/", overwrite=True, keep_config=True)
    cs.open("input").pick("config.intermediate_size", "3,1").save("output/")
    edited = cs.open("output")
    up = state["model.layers.1.mlp.up_proj.weight"][[3, 1]]
    assert torch.equal(edited["ema.model.layers.1.mlp.up_proj.weight"], up * 0.99)
    assert torch.equal(edited["model.layers.2.mlp.up_proj.weight"], up + 1)


def test_pick_follows_edit_of_layers():
    model = save_model("llama", intermediate_size=56)
    cs.open("input").layers("model.layers", "0,1,1").pick("config.intermediate_size", "0..9").save("output/")
    cs.open("input").layers("model.layers", "0,1,1").save("deep/")
    assert model.config.num_hidden_layers == 2
    assert_equals_masked_model(load_model("deep"), "mlp", 56, range(10))


def test_nested_key_selects_one_tower():
    model = build_llava().eval()
    model.save_pretrained("input")
    with raises_surgery_error("ambiguous.* or config.text_config.intermediate_size"):
        cs.open("input").pick("config.intermediate_size", "0")
    cs.open("input").resize("config.vision_config.intermediate_size", 30).resize("config.vocab_size", 99).save(
        "output/"
    )
    edited = load_model(model_class=type(model))
    assert (edited.config.vision_config.intermediate_size, edited.config.text_config.vocab_size) == (30, 99)
    inputs = {"input_ids": torch.tensor([[1, 95, 95, 95, 95, 7]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    assert oracles.is_close(edited(**inputs).logits[..., :96], model(**inputs).logits)


def test_extract_takes_config_of_submodel(run):
    model = build_llava()
    model.save_pretrained("input")
    run("extract language_model input -o output/")
    assert oracles.is_close(oracles.compute_logits(load_model()), oracles.compute_logits(model))
    run("extract vision_tower input -o vision/")
    assert_same_tensors(
        load_pretrained("vision", transformers.AutoModel).state_dict(), model.model.vision_tower.state_dict()
    )
    run("apply -e 'extract language_model' -e 'pick config.vocab_size 0..9,20..58,95' input -o trimmed/")
    assert (load_model("trimmed").config.vocab_size, read_config("trimmed")["eos_token_id"]) == (50, 40)


def test_timm_directory_is_edited_and_validated():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit", num_classes=4).eval()
    timm.models.save_for_hf(model, "input", model_config={"label_names": list("abcd")}, safe_serialization=True)
    cs.open("input").pick("config.num_classes", "3,1").save("output/")
    edited = timm.create_model("local-dir:output", pretrained=True).eval()
    images = torch.randn(1, 3, 160, 160)
    assert oracles.is_close(edited(images), model(images)[:, [3, 1]])
    assert read_config()["label_names"] == ["d", "b"]

    shallow = cs.open("input").drop("blocks.5").resize("config.in_chans", 4)
    apply_suggested_steps(shallow, capture_error_message(shallow.save, "shallow/")).save("shallow/")
    model.blocks = model.blocks[:5]
    edited = timm.create_model("local-dir:shallow", pretrained=True).eval()
    assert oracles.is_close(edited(torch.cat([images, images[:, :1]], dim=1)), model(images))


def test_pipeline_components_are_edited(run):
    pipeline = build_tiny_pipeline()
    pipeline.save_pretrained("input")
    steps = "-e 'resize config.unet.in_channels 9' -e 'resize config.text_encoder.intermediate_size 30'"
    run(f"apply {steps} input -o output/")
    edited = type(pipeline).from_pretrained("output", tokenizer=None)
    input_ids = torch.tensor([[0, 5, 1]])
    text = pipeline.text_encoder(input_ids).last_hidden_state
    assert oracles.is_close(edited.text_encoder(input_ids).last_hidden_state, text)
    latents = torch.randn(1, 9, 8, 8)
    assert oracles.is_close(edited.unet(latents, 1, text).sample, pipeline.unet(latents[:, :4], 1, text).sample)

    by_name = cs.open("input").resize("unet.conv_in.weight", 9, dim=1)
    apply_suggested_steps(by_name, capture_error_message(by_name.save, "manual/")).save("manual/")
    assert read_config("manual/unet")["in_channels"] == 9


def test_diffusers_mlp_is_verified_without_model_inputs():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "freq_dim": 8, "num_layers": 2}
    model = diffusers.WanTransformer3DModel(**sizes, ffn_dim=56).eval()
    model.save_pretrained("input")
    cs.open("input").pick("config.ffn_dim", "20..0").save("output/")
    inputs = (torch.randn(1, 16, 1, 4, 4), torch.tensor([1]), torch.randn(1, 3, 8))
    with oracles.mask_units(model, "mlp", 56, range(21)):
        expected = model(*inputs).sample
    assert oracles.is_close(type(model).from_pretrained("output")(*inputs).sample, expected)


def test_edit_leaves_random_generator_unchanged():
    save_model("llama")
    state = torch.get_rng_state()
    cs.open("input").resize("config.intermediate_size", 100, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
