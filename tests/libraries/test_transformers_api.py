"""Tests of our transformers interface against the real library."""

import json

import pytest
import torch
from helpers import assert_same_tensors, build_tiny_model

from ckptsurgeon.libraries import transformers_api

transformers = pytest.importorskip("transformers")


def test_pretrained_model_and_declared_ties_are_detected():
    model = build_tiny_model("bert")
    assert transformers_api.is_pretrained_model(model) and not transformers_api.is_pretrained_model(model.cls)
    assert transformers_api.is_pretrained_class(transformers.PreTrainedModel)
    ties = transformers_api.get_declared_ties(model)
    assert ties["cls.predictions.decoder.weight"] == "bert.embeddings.word_embeddings.weight"
    assert transformers_api.get_declared_ties(model.cls) == {}
    assert dict(transformers_api.collect_declared_ties({"a.": model})) == {f"a.{k}": f"a.{v}" for k, v in ties.items()}


def test_initialize_ignores_initialized_flag():
    model = build_tiny_model("llama")
    layer = model.model.layers[0].mlp.up_proj
    layer.weight.data.zero_()
    model.initialize_weights()
    assert vars(layer)[transformers_api.INITIALIZED_FLAG] and not layer.weight.any()
    assert hasattr(model, transformers_api.INIT_METHOD)
    transformers_api.initialize_module(model, layer)
    assert layer.weight.all()


def test_is_optional_matches_from_pretrained():
    config = transformers.BartConfig(vocab_size=8, d_model=16, encoder_layers=1, decoder_layers=1)
    model = transformers.BartForConditionalGeneration(config)
    names = ["final_logits_bias", "model.encoder.layernorm_embedding.bias"]
    model.save_pretrained("checkpoint", state_dict={k: v for k, v in model.state_dict().items() if k not in names})
    missing = type(model).from_pretrained("checkpoint", output_loading_info=True)[1]["missing_keys"]
    assert (
        [name for name in names if not transformers_api.is_optional_tensor(model, name)] == list(missing) == names[1:]
    )


def test_build_model_ignores_remote_code_settings():
    config = build_tiny_model("qwen3").config.to_diff_dict() | {"architectures": ["Qwen3ForCausalLM"]}
    assert transformers_api.find_model_class(config) is transformers.Qwen3ForCausalLM
    assert transformers_api.find_model_class(config | {"architectures": None}) is transformers.Qwen3Model
    for other in ({"architectures": ["Mine"]}, {"architectures": ["AutoConfig"]}, {"model_type": "mine"}):
        assert transformers_api.find_model_class(config | other) is None
    model = transformers_api.build_model(config | {"attn_implementation": "someone/kernel", "auto_map": {"A": "b.C"}})
    assert model.config._attn_implementation == "eager"
    assert transformers_api.complete_config(config | {"layer_types": None})["layer_types"] == ["full_attention"] * 2


def test_task_class_is_found_for_each_peft_task():
    tasks = ["CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION"]
    heads = ["CausalLM", "ConditionalGeneration", "SequenceClassification", None, "QuestionAnswering", None]
    class_names = [transformers_api.find_task_class_name({"model_type": "bart"}, task) for task in tasks]
    assert class_names == [head and f"BartFor{head}" for head in heads]
    assert transformers_api.find_task_class_name({"model_type": "bert"}, "TOKEN_CLS") == "BertForTokenClassification"


def test_completed_config_parses_infinity():
    text = transformers.Mamba2Config().to_json_string()
    assert "__float__" in text
    assert transformers_api.complete_config(json.loads(text))["time_step_limit"] == [0, float("inf")]


@pytest.mark.parametrize("model_type", ["gpt_neox", "mixtral"])
def test_conversions_map_checkpoint_to_state_dict(model_type):
    from safetensors.torch import load_file

    model = build_tiny_model(model_type)
    model.save_pretrained("a")
    stored = load_file("a/model.safetensors")
    state = model.state_dict()
    stored_shapes = {name: tuple(tensor.shape) for name, tensor in stored.items()}
    model_shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    conversions = transformers_api.ModelConversions(model, model_shapes.get, len(model_shapes)).plan_conversions(
        [*stored, "unused"]
    )
    assert (
        all(isinstance(conversion, transformers_api.WeightConversion) for conversion in conversions)
        and stored.keys() != state.keys()
    )
    assert {
        name: shape
        for conversion in conversions
        for name, shape in conversion.infer_result_shapes(stored_shapes).items()
    } == model_shapes
    assert sorted(name for conversion in conversions for name in conversion.targets) == sorted(model_shapes)
    assert_same_tensors(
        {name: tensor for conversion in conversions for name, tensor in conversion.convert_tensors(stored).items()},
        state,
    )
    for conversion in conversions:
        if conversion.has_converter:
            with pytest.raises(transformers_api.CONVERSION_ERRORS):
                conversion.convert_tensors(stored | {conversion.source_names[0]: torch.ones(1)})


def test_is_declared_unused_matches_from_pretrained():
    model = build_tiny_model("t5")
    names = ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight", "other"]
    model.save_pretrained("checkpoint", state_dict=model.state_dict() | {name: torch.ones(1) for name in names})
    unexpected = type(model).from_pretrained("checkpoint", output_loading_info=True)[1]["unexpected_keys"]
    assert [name for name in names if not transformers_api.is_ignored_checkpoint_tensor(model, name)] == list(
        unexpected
    )


def test_token_embedding_and_head_are_found():
    model = build_tiny_model("gpt2")
    assert transformers_api.get_token_embedding(model) is model.transformer.wte
    assert transformers_api.get_token_head(model) is model.lm_head
    assert transformers_api.get_token_head(model.transformer) is None


@pytest.mark.parametrize(
    "class_name",
    ["MixtralForCausalLM", "ViTForImageClassification", "WhisperForConditionalGeneration", "Wav2Vec2Model"],
)
def test_example_inputs_run_on_meta_device(class_name):
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        model = model_class(model_class.config_class(num_hidden_layers=1, attn_implementation="eager")).eval()
        transformers_api.select_static_shape_experts(model)
        candidates = transformers_api.build_example_inputs(model)
        assert model(**candidates[-1])[0].is_meta


def test_key_aliases_map_standard_names():
    assert transformers_api.get_key_aliases(build_tiny_model("gpt2"), "")["num_hidden_layers"] == "n_layer"
    assert transformers_api.get_key_aliases(build_tiny_model("gpt2"), "absent_config.") == {}


def test_standalone_classes_start_with_text_head():
    assert transformers_api.list_standalone_class_names({"model_type": "llama"}) == ["LlamaForCausalLM", "LlamaModel"]
