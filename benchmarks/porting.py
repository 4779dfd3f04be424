"""`load(example_inputs=)`, against one forward pass of each of the two models."""

from functools import partial

import torch
from measure import format_duration, measure_call, measure_interleaved, print_header, print_row

import ckptsurgeon as cs


def iter_model_pairs():
    import timm
    import transformers

    vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    timm_vit = timm.create_model("vit_base_patch16_224")
    yield "ViT-B, transformers into timm", vit, timm_vit
    yield "ViT-B, timm into transformers", timm_vit, vit
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    yield "ResNet-50, timm into transformers", timm.create_model("resnet50"), resnet


@torch.no_grad()
def run_forward_passes(models, images):
    for model in models:
        model(images)


def benchmark_activation_matching(options):
    print_header("Matching by activations, on one image", "models", "load", "two forward passes", "ratio")
    images = torch.randn(1, 3, 224, 224)
    for label, source, target in iter_model_pairs():
        load = partial(cs.load, target.eval(), source.eval(), example_inputs=(images,))
        forward = partial(run_forward_passes, (source, target), images)
        result, baseline = measure_interleaved(3, partial(measure_call, load), partial(measure_call, forward))
        ratio = f"{result.seconds / baseline.seconds:.1f}"
        print_row(label, format_duration(result.seconds), format_duration(baseline.seconds), ratio)
