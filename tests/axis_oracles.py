"""Judges an edit of a config key by loading its output, and by masking the activations of the original model.

Nothing here knows the layout of a weight: a unit is masked where its activation enters a matrix product.
"""

import contextlib
import copy
import re
import shutil

import architectures
import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

import ckptsurgeon as cs

AXES = ("vocabulary", "labels", "mlp", "heads", "experts")
MLP_WIDTH = 56  # these sizes differ from all others in a shrunken model
EXPERT_COUNT = 12
_MLP_KEYS = ("moe_intermediate_size", "intermediate_size", "ffn_dim", "d_ff", "n_inner", "encoder_ffn_dim", "dff")
_MLP_KEYS += ("ffn_hidden_size", "hidden_dim", "d_inner", "feed_forward_size")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_OUTPUT_PROJECTION = re.compile(r"o_proj|out_proj|c_proj|dense|o|wo|Wo|proj|out|output_proj")
_TEXT_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_TEXT_TO_TEXT")
_FIRST_ORDINARY_ID = 8
INPUT_IDS = torch.arange(20, 42).reshape(2, 11)  # no axis has this length, since a sparse attention also calls topk


class NotApplicableError(Exception):
    """The architecture's config cannot express the axis, or its unedited model cannot be saved, loaded and run."""


def list_text_model_types():
    return sorted(set().union(*(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _TEXT_HEADS)))


def compute_logits(model, input_ids=INPUT_IDS):
    inputs = {"input_ids": input_ids}
    if model.config.is_encoder_decoder and "Classification" not in type(model).__name__:
        inputs["decoder_input_ids"] = input_ids
    torch.manual_seed(0)
    with torch.no_grad():
        return model.eval()(**inputs).logits.clamp(-1e4, 1e4)


def is_close(actual, expected):
    return actual.shape == expected.shape and (actual - expected).norm() <= 2e-4 * expected.norm()


def perturb_weights(model):
    """Add noise to the weights, since a constant initial value hides a wrong order."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.1 * (torch.randn_like(tensor) if tensor.ndim > 1 else torch.rand_like(tensor)))
    return model


class _ActivationMask(torch.overrides.TorchFunctionMode):
    """Masks the `removed` of `size` features: as inputs of a matrix product, or with `is_router` as its outputs."""

    def __init__(self, size, removed, is_router):
        super().__init__()
        self.size = size
        self.removed = torch.tensor(removed)
        self.is_router = is_router

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        is_product = name in ("linear", "matmul", "__matmul__", "addmm", "bmm")
        args = list(args)
        if not self.is_router and is_product:
            position = int(name == "addmm")
            args[position] = self._fill(args[position], 0)
        if self.is_router and name == "topk":
            args[0] = self._fill(args[0], -1e9)
        result = func(*args, **kwargs or {})
        return self._fill(result, -1e4) if self.is_router and name == "linear" and args[1].ndim == 2 else result

    def _fill(self, tensor, value):
        return tensor.index_fill(-1, self.removed, value) if tensor.shape[-1] == self.size else tensor


@contextlib.contextmanager
def _mask_heads(model, count, removed):
    def zero_heads(module, args):
        return args[0].unflatten(-1, (count, -1)).index_fill(-2, torch.tensor(removed), 0).flatten(-2)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            for name, child in module.named_children():
                if type(module).__name__.endswith(("Attention", "MLA")) and _OUTPUT_PROJECTION.fullmatch(name):
                    stack.enter_context(child.register_forward_pre_hook(zero_heads))
        yield


def mask_units(model, axis, count, retained):
    """Return a context in which `model` does not use the units of a hidden `axis` that are not in `retained`."""
    removed = sorted(set(range(count)) - set(retained))
    if not removed:
        return contextlib.nullcontext()
    return _mask_heads(model, count, removed) if axis == "heads" else _ActivationMask(count, removed, axis == "experts")


def _find_key(config, candidates):
    return next((key for key in candidates if type(getattr(config, key, "")) in (int, type(None))), None)


def _list_settings(text_config, axis):
    """Return the key of `axis`, and the settings to try for the model under test, each with those of a smaller one."""
    if axis == "vocabulary":
        return "vocab_size", [({}, {"vocab_size": getattr(text_config, "vocab_size", 0) - 8})]
    if axis == "labels":
        return "num_labels", [({"num_labels": 5, "pad_token_id": 1}, {"num_labels": 3})]
    if axis == "mlp":
        keys = [key for key in _MLP_KEYS if _find_key(text_config, [key])]
        # Several shared experts are one wider MLP, which the mask would not recognize by its width.
        shared = {key: 1 for key in vars(text_config) if re.fullmatch(r"(\w+_)?(n|num)_shared_experts?", key)}
        return None, [({key: MLP_WIDTH} | shared, {key: 40}) for key in keys]
    if axis == "experts":
        keys = [key for key in _EXPERT_KEYS if _find_key(text_config, [key])]
        active = {"num_experts_per_tok": 2} if hasattr(text_config, "num_experts_per_tok") else {}
        return None, [({key: EXPERT_COUNT} | active, {key: 8}) for key in keys]
    head_size = {"head_dim": vars(text_config).get("head_dim") or 16}
    variants = [({"num_attention_heads": 4}, {"num_attention_heads": 2} | head_size)]
    if hasattr(text_config, "num_key_value_heads"):
        [(full, half)] = variants
        variants = [(full | {"num_key_value_heads": n}, half | {"num_key_value_heads": n // 2}) for n in (2, 4)]
    return "num_attention_heads", variants


def _with_settings(config, settings, is_top_level):
    config = copy.deepcopy(config)
    section = config if is_top_level else _get_text_config(config)
    for key, value in settings.items():
        with contextlib.suppress(AttributeError):  # a read-only property
            setattr(section, key, value)
    return config


def _get_text_config(config):
    return getattr(config, "text_config", None) or config


def _get_shapes(model_class, config):
    with torch.device("meta"):
        return {name: tensor.shape for name, tensor in model_class(config).state_dict().items()}


def _is_smaller_model(model_class, config, reference_config):
    """Whether `config` only removes weights. If the heads divide the hidden size, fewer heads are larger."""
    shapes = _get_shapes(model_class, config)
    reference = _get_shapes(model_class, reference_config)
    return shapes != reference and all(shape.numel() <= reference[name].numel() for name, shape in shapes.items())


def load_model(model_class, directory):
    model, loading_info = model_class.from_pretrained(
        directory, output_loading_info=True, attn_implementation="eager", experts_implementation="eager"
    )
    assert not any(loading_info.values()), loading_info
    return model


def save_model_with_axis(template, axis, directory):
    """Save a model like `template` whose config expresses `axis`. Returns the loaded model, the key and its value."""
    model_class = type(template)
    if axis == "labels":
        class_name = modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(template.config.model_type)
        model_class = getattr(transformers, class_name or "", None)
    fixed_key, variants = _list_settings(_get_text_config(template.config), axis)
    for settings, smaller_settings in variants if model_class else ():
        with contextlib.suppress(Exception):
            config = _with_settings(template.config, settings, axis == "labels")
            smaller = _with_settings(config, smaller_settings, axis == "labels")
            if not _is_smaller_model(model_class, smaller, config):
                continue
            shutil.rmtree(directory, ignore_errors=True)
            perturb_weights(model_class(config)).save_pretrained(directory)
            model = load_model(model_class, directory)
            key = fixed_key or next(iter(smaller_settings))
            section = config if axis == "labels" else _get_text_config(config)
            if compute_logits(model).isfinite().all():
                return model, key if section is config else f"text_config.{key}", getattr(section, key)
    raise NotApplicableError


def _choose_indices(model, axis, count):
    """Return a permutation of `count` units, and a shuffled subset."""
    generator = np.random.default_rng(0)
    if axis == "heads":
        return [3, 2, 0, 1], [3, 2]
    if axis != "vocabulary":
        order = generator.permutation(count).tolist()
        return order, order[: {"labels": 3, "mlp": 40, "experts": 8}[axis]]
    # Special tokens stay in place, as they do when a vocabulary is trimmed.
    order = np.arange(count)
    order[_FIRST_ORDINARY_ID:100] = generator.permutation(order[_FIRST_ORDINARY_ID:100])
    return order.tolist(), [index for index in order.tolist() if index not in range(90, 98)]


def judge_edits(template, axis):
    """Return whether a permutation and a pruning of `axis` give the expected logits. A refusal raises."""
    model, key, count = save_model_with_axis(template, axis, "input")
    original = compute_logits(model)
    for indices in _choose_indices(model, axis, count):
        input_ids = INPUT_IDS
        if axis in ("vocabulary", "labels"):
            expected = original[..., indices]
        else:
            with mask_units(model, axis, count, indices):
                expected = compute_logits(model)
            if len(indices) < count and is_close(expected, original):
                raise NotApplicableError  # text inputs do not reach the axis
        if axis == "vocabulary":
            input_ids = INPUT_IDS.clone().apply_(indices.index)
        shutil.rmtree("output", ignore_errors=True)
        cs.open("input").pick(f"config.{key}", indices).save("output/")
        if not is_close(compute_logits(load_model(type(model), "output"), input_ids), expected):
            return False
    return True


def build_template(kind):
    factory = architectures.find_model_factory(kind)
    if factory is None:
        raise NotApplicableError
    return factory()
