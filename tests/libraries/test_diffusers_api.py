"""Tests of our diffusers interface against the real library."""

import json

import pytest
import torch
from helpers import build_tiny_pipeline, raises_surgery_error

import ckptsurgeon as cs
from ckptsurgeon.libraries import diffusers_api


def test_lora_metadata_key_matches_diffusers():
    loaders = pytest.importorskip("diffusers.loaders.lora_base")
    assert diffusers_api.LORA_METADATA == loaders.LORA_ADAPTER_METADATA_KEY


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_build_model_matches_config():
    unet = build_tiny_pipeline().unet
    config = json.loads(unet.to_json_string())
    assert diffusers_api.find_model_class(config) is type(unet)
    assert diffusers_api.build_model(config).state_dict().keys() == unet.state_dict().keys()
    for name in ("Mine", "DDIMScheduler", "__version__", None):
        assert diffusers_api.find_model_class(config | {"_class_name": name}) is None


def test_reinit_rejects_group_offloading_to_disk():
    unet = build_tiny_pipeline().unet
    unet.enable_group_offload(torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path="off")
    assert diffusers_api.HOOKS in vars(unet.conv_in) and diffusers_api.is_offloaded_to_disk(unet.conv_in)
    with raises_surgery_error("offloaded to disk by diffusers"):
        cs.reinit(unet, init=0)
