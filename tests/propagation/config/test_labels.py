"""The settings with one item per class are updated with the rows of the classifier."""

import json
import pathlib

import pytest
import torch
from advice_parsing import apply_suggested_steps, capture_error_message
from helpers import load_pretrained, raises_surgery_error

import ckptsurgeon as cs


def read_config(directory):
    return json.loads(pathlib.Path(directory, "config.json").read_text())


@pytest.mark.parametrize(
    ("step", "expected_labels"),
    [("pick fc 2,1,0", "fox dog cat"), ("pick fc 2,0", "fox cat"), ("resize fc 4", "cat dog fox LABEL_3")],
)
def test_timm_labels_update_with_classifier(run, step, expected_labels):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_resnet", num_classes=3)
    labels = {"label_names": ["cat", "dog", "fox"], "label_descriptions": {"cat": "Cat", "dog": "Dog", "fox": "Fox"}}
    timm.models.save_for_hf(model, "input", safe_serialization=True, model_config=labels)
    run(f"{step} input -o output/")
    result = timm.create_model("local-dir:output", pretrained=True)
    names = result.pretrained_cfg["label_names"]
    assert names == expected_labels.split()
    assert result.pretrained_cfg["label_descriptions"].keys() == set(names)
    assert torch.equal(result.fc.weight[names.index("fox")], model.fc.weight[2])
    assert result.pretrained_cfg["input_size"] == model.pretrained_cfg["input_size"]


def save_custom_classifier():
    config = {
        "num_classes": 3,
        "class_to_idx": {"a": 0, "b": 1, "c": 2},
        "loss": {"class_weights": [0.1, 0.2, 0.7]},
        "mean": [0.4, 0.5, 0.6],
    }
    tensors = {"conv.weight": torch.ones(8, 3, 3, 3), "out.weight": torch.ones(3, 8), "out.bias": torch.ones(3)}
    cs.open(tensors).save("input/", config=config)


def test_settings_of_unknown_framework_are_updated():
    save_custom_classifier()
    cs.open("input").pick("out", "2,0").save("output/")
    assert read_config("output") == {
        "num_classes": 2,
        "class_to_idx": {"c": 0, "a": 1},
        "loss": {"class_weights": [0.7, 0.1]},
        "mean": [0.4, 0.5, 0.6],
    }
    with raises_surgery_error("out.bias changed"):
        cs.open("input").pick("out.weight", "2,0").save("without_bias/")


def test_new_classifier_rows_require_explicit_per_class_values():
    save_custom_classifier()
    checkpoint = cs.open("input").resize("out", 4)
    apply_suggested_steps(checkpoint, capture_error_message(checkpoint.save, "output/"), VALUE=[1, 1, 1, 1]).save(
        "output/"
    )
    assert read_config("output")["class_to_idx"] == {"a": 0, "b": 1, "c": 2, "LABEL_3": 3}


def test_library_identifies_classifier_with_background_row():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 4}
    config = transformers.YolosConfig(**sizes, image_size=[32, 32], id2label=dict(enumerate("abc")))
    transformers.YolosForObjectDetection(config).save_pretrained("input")
    cs.open("input").pick("class_labels_classifier.layers.2", "2,0,3").save("output/")
    assert load_pretrained("output", transformers.YolosForObjectDetection).config.id2label == {0: "c", 1: "a"}
    cs.open("input").pick("bbox_predictor.layers.2", "1,0,3,2").save("other_head/")
    assert read_config("other_head") == read_config("input")
