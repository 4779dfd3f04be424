"""`diff` by outputs against hooks that keep every activation, and `rename="auto"` against rules that are given."""

import copy
from functools import partial

import timm
import torch
import torchvision
import transformers
from measure import TIME_COLUMNS, format_time_cells, measure_call, measure_interleaved, print_header, print_row
from torch import nn

import ckptsurgeon as cs


def record_activations(model, inputs):
    activations = {}

    def store_output(name, module, args, output):
        if isinstance(output, torch.Tensor):
            activations[name] = output.clone()

    handles = [module.register_forward_hook(partial(store_output, name)) for name, module in model.named_modules()]
    with torch.no_grad():
        model(inputs)
    for handle in handles:
        handle.remove()
    return activations


def compare_with_hooks(a, b, inputs):
    """The usual script: compare the weights, then the activations by name."""
    new_state = b.state_dict()
    changed_names = [name for name, tensor in a.state_dict().items() if not torch.equal(tensor, new_state[name])]
    old = record_activations(a, inputs)
    new = record_activations(b, inputs)
    return changed_names, next(name for name in old if not torch.allclose(old[name], new[name], atol=1e-5))


def iter_cases():
    """Yield a label, the call, and its baseline."""
    for name, batch_size, layer_name in (
        ("resnet50", 4, "layer4.1.conv1"),
        ("vit_small_patch16_224", 4, "blocks.10.mlp.fc1"),
    ):
        model = timm.create_model(name, **({"zero_init_last": False} if name == "resnet50" else {})).eval()
        edited = copy.deepcopy(model)
        nn.init.normal_(edited.get_submodule(layer_name).weight)
        images = torch.randn(batch_size, 3, 224, 224)
        call = partial(cs.diff, model, edited, example_inputs=images)
        yield f"`diff(example_inputs=)`, {name}", call, partial(compare_with_hooks, model, edited, images)
    source = torchvision.models.resnet50()
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    rules = dict(cs.open(source).match(model).rules)
    call = partial(cs.load, model, source)
    yield '`rename="auto"`, ResNet-50 into transformers', partial(call, rename="auto"), partial(call, rename=rules)


def benchmark_comparisons(options):
    print_header("Comparing and renaming models", "call", *TIME_COLUMNS)
    for label, call, baseline in iter_cases():
        results = measure_interleaved(options.repeats, partial(measure_call, call), partial(measure_call, baseline))
        print_row(label, *format_time_cells(*results))
