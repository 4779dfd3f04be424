"""Access to transformers models, configs and weight conversions. Nothing here depends on one architecture."""

import copy
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

lazy import torch

from ckptsurgeon.libraries.class_names import get_mro_class_names, isinstance_by_name

_Shape = tuple[int, ...]

INIT_METHOD = "_init_weights"
"""The method that initialises one module. The other init methods call it for each module that is not yet marked."""

INITIALIZED_FLAG = "_is_hf_initialized"
"""The attribute that marks a module as initialised."""


_DOWNLOAD_SETTINGS = re.compile(
    r"_?(attn|experts)_implementation\w*|(quantization|compression|fusion)_config|auto_map|use_pretrained_backbone"
    r"|(backbone|model)_(kwargs|args)"
)


_EXAMPLE_LENGTH = 4  # tokens
_EXAMPLE_AUDIO_LENGTH = 16_000  # samples, or one second
_DEFAULT_IMAGE_SIZE = 224  # pixels

_AUTO_TASKS_BY_PEFT_TASK = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}


def is_pretrained_model(module: object) -> bool:
    return is_pretrained_class(type(module))


def is_pretrained_class(cls: type) -> bool:
    return "PreTrainedModel" in get_mro_class_names(cls)


def initialize_module(model: Any, module: Any) -> None:
    """Initialise `module` as the constructor of `model` does: with all its descendants marked as initialised."""
    for child in module.children():
        if not vars(child).get(INITIALIZED_FLAG):
            for descendant in child.modules():
                vars(descendant)[INITIALIZED_FLAG] = True
    getattr(model, INIT_METHOD)(module)


def get_declared_ties(module: Any) -> Mapping[str, str]:
    """Map each name that the constructor of `module` ties after initialisation to the name of its source."""
    return (vars(module).get("all_tied_weights_keys") or {}) if is_pretrained_model(module) else {}


def collect_declared_ties(modules: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the `get_declared_ties` of all `modules` (by prefix), as pairs of prefixed names."""
    return [
        (prefix + tied_name, prefix + source_name)
        for prefix, module in modules.items()
        for tied_name, source_name in get_declared_ties(module).items()
    ]


def is_optional_tensor(model: Any, name: str) -> bool:
    """Whether `from_pretrained` accepts a checkpoint for `model` that lacks the tensor `name`."""
    return any(re.search(pattern, name) for pattern in getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def is_ignored_checkpoint_tensor(model: Any, name: str) -> bool:
    """Whether `from_pretrained` silently discards the tensor `name` of a checkpoint for `model`."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def get_token_embedding(model: Any) -> Any:
    """Return the `nn.Embedding` that token ids index, or None if `model` declares none."""
    module = _call_module_getter(model, "get_input_embeddings")
    return module if isinstance(module, torch.nn.Embedding) else None


def get_token_head(model: Any) -> Any:
    """Return the `nn.Linear` that has one output per token, or None if `model` declares none."""
    module = _call_module_getter(model, "get_output_embeddings")
    return module if isinstance(module, torch.nn.Linear) else None


def _call_module_getter(model: Any, method_name: str) -> Any:
    try:
        return getattr(model, method_name)()
    except AttributeError, NotImplementedError, TypeError:
        return None


def build_example_inputs(model: Any) -> list[dict[str, Any]]:
    """Return candidate keyword arguments for `model.forward`, in the order to try: first with labels, then without.

    The tensors are on the default device. The list is empty if the shape of the model's main input is not known.
    """
    main_input = _build_main_input(model)
    if main_input is None:
        return []
    parameters = inspect.signature(model.forward).parameters
    inputs = {model.main_input_name: main_input}
    if "use_cache" in parameters:  # without a cache, the model reads the position ids to detect packed sequences
        inputs["use_cache"] = True
    token_ids = torch.zeros(1, _EXAMPLE_LENGTH, dtype=torch.long)
    class_index = torch.zeros(1, dtype=torch.long)
    class_scores = torch.zeros(1, getattr(model.config, "num_labels", 1))
    labels = [token_ids, class_index, class_scores] if "labels" in parameters else []
    decoder_inputs = {"decoder_input_ids": token_ids} if "decoder_input_ids" in parameters else {}
    return [*(inputs | {"labels": tensor} for tensor in labels), inputs | decoder_inputs]


def _build_main_input(model: Any) -> Any:
    config = model.config
    match model.main_input_name:
        case "input_ids":
            return torch.zeros(1, _EXAMPLE_LENGTH, dtype=torch.long)
        case "input_values":
            return torch.zeros(1, _EXAMPLE_AUDIO_LENGTH)
        case "input_features" if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
            return torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions)
        case "pixel_values":
            size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
            sizes = (size, size) if isinstance(size, int) else size
            return torch.zeros(1, getattr(config, "num_channels", 3), *sizes)
    return None


def get_key_aliases(model: Any, section_path: str) -> Mapping[str, str]:
    """Map the standard keys of one section of the config of `model` to its own, as `num_hidden_layers` to `n_layer`."""
    section = getattr(model, "config", None)
    for name in filter(None, section_path.split(".")):
        section = getattr(section, name, None)
    return getattr(section, "attribute_map", None) or {}


def select_static_shape_experts(model: Any) -> None:
    """Select the experts implementation of `model` whose shapes do not depend on values, for the meta device."""
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("batched_mm")


def find_model_class(config: Mapping[str, Any]) -> Any:
    """Return the model class that `config` names. None if transformers is absent, older than 5, or lacks it."""
    try:
        import transformers
        import transformers.core_model_loading

        config_class = transformers.CONFIG_MAPPING[config["model_type"]]
        class_names = config.get("architectures")
        cls = getattr(transformers, class_names[0]) if class_names else transformers.MODEL_MAPPING[config_class]
        return cls if issubclass(cls, transformers.PreTrainedModel) else None
    except ImportError, LookupError, AttributeError, TypeError:
        return None


def find_task_class_name(config: Mapping[str, Any], task: object) -> str | None:
    """Return the name of the class with the base model of `config` and the head for peft's task type `task`."""
    from transformers.models.auto import modeling_auto

    class_names = getattr(modeling_auto, f"MODEL_FOR_{_AUTO_TASKS_BY_PEFT_TASK.get(str(task))}_MAPPING_NAMES", {})
    class_name = class_names.get(config.get("model_type"))
    return class_name if isinstance(class_name, str) else None


def list_standalone_class_names(config: Mapping[str, Any]) -> list[str]:
    """Return the classes for a composite model's part with `config`: those with a text head, then the base model."""
    from transformers.models.auto import modeling_auto

    base_name = modeling_auto.MODEL_MAPPING_NAMES.get(config["model_type"])
    names = [find_task_class_name(config, "SEQ_2_SEQ_LM"), find_task_class_name(config, "CAUSAL_LM"), base_name]
    return [name for name in names if isinstance(name, str)]


def _parse_config(config: Mapping[str, Any]) -> Any:
    """Return the config object for `config`, without the keys that could trigger a download of code or files."""
    import transformers

    def sanitize_section(section: dict[str, Any]) -> Any:
        if section.keys() == {"__float__"}:  # how transformers writes an infinity
            return float(section["__float__"])
        if "/" in str(section.get("backbone")):  # a repository, whose config would be downloaded
            section["backbone"] = None
        return {key: value for key, value in section.items() if not _DOWNLOAD_SETTINGS.fullmatch(key)}

    settings = json.loads(json.dumps(config), object_hook=sanitize_section)
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(settings, attn_implementation="eager")


def complete_config(config: Mapping[str, Any]) -> Any:
    """Return `config` with the default values that transformers adds."""
    return json.loads(json.dumps(_parse_config(config).to_dict(), default=str))


def build_model(config: Mapping[str, Any]) -> Any:
    return find_model_class(config)(_parse_config(config))


CONVERSION_ERRORS = (RuntimeError, ValueError, LookupError, ArithmeticError, AssertionError, AttributeError)
"""The exceptions that a conversion raises for incompatible tensors."""


class WeightConversion(NamedTuple):
    """How `from_pretrained` derives one or more model tensors from checkpoint tensors."""

    source_groups: Sequence[Sequence[str]]  # checkpoint names, one list per source pattern, such as all experts' `w1`
    targets: Sequence[str]  # model names
    converter: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None  # None if at most the name changes
    is_renamed: bool = False  # the name changes by more than the base model's prefix

    @property
    def source_names(self) -> list[str]:
        return [name for names in self.source_groups for name in names]

    @property
    def has_converter(self) -> bool:
        return self.converter is not None

    @property
    def is_identity(self) -> bool:
        return not self.has_converter and not self.is_renamed

    def convert_tensors(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """Compute the model tensors from the checkpoint `tensors`."""
        return self.converter(tensors) if self.converter else {self.targets[0]: tensors[self.source_names[0]]}

    def infer_result_shapes(self, shapes: Mapping[str, _Shape | None]) -> dict[str, _Shape | None]:
        """Return the model tensors' shapes (None if unknown) for the source `shapes`. Empty if conversion fails."""
        source_shapes = {name: shapes[name] for name in self.source_names}
        if not self.has_converter:
            return dict.fromkeys(self.targets, source_shapes[self.source_names[0]])
        known_shapes = {name: shape for name, shape in source_shapes.items() if shape is not None}
        if len(known_shapes) < len(self.source_names):
            return dict.fromkeys(self.targets)
        try:
            results = self.convert_tensors(
                {name: torch.empty(shape, device="meta") for name, shape in known_shapes.items()}
            )
        except CONVERSION_ERRORS:
            return {}
        return {name: tuple(tensor.shape) for name, tensor in results.items()}


class ModelConversions:
    """The renames and conversions that `from_pretrained` applies for `model`. Falsy if none, as before transformers 5.

    Args:
        get_shape: Returns the shape of the model's tensor with a given name, or None if there is no such tensor.
        tensor_count: The number of tensors in the model.
    """

    def __init__(self, model: Any, get_shape: Callable[[str], _Shape | None], tensor_count: int) -> None:
        self._model = model
        self.get_shape = get_shape
        self.tensor_count = tensor_count
        try:
            from transformers.conversion_mapping import get_model_conversion_mapping
        except ImportError:
            self._transforms = []
        else:
            self._transforms = get_model_conversion_mapping(model)

    def __bool__(self) -> bool:
        return bool(self._transforms)

    def resolve_base_prefix(self, name: str) -> str:
        """Remove or add the base model's prefix, if that turns `name` into one of the model's names."""
        prefix = f"{self._model.base_model_prefix}."
        candidates = (name.removeprefix(prefix), prefix + name) if name.startswith(prefix) else (prefix + name,)
        return next((candidate for candidate in candidates if self.get_shape(candidate) is not None), name)

    def is_fused_tensor(self, name: str) -> bool:
        """Whether the model's tensor `name` is fused from several source patterns, as `gate_up_proj` is."""
        for transform in self._transforms:
            is_fusion = isinstance_by_name(transform, "WeightConverter") and len(transform.source_patterns) > 1
            if is_fusion and any(f"{target.strip('.')}." in f"{name}." for target in transform.target_patterns):
                return True
        return False

    def plan_conversions(self, names: Iterable[str]) -> list[WeightConversion]:
        """Plan the conversion of the checkpoint tensors in `names`, omitting the tensors that the model ignores."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        transforms = copy.deepcopy(self._transforms)  # a renaming is stateful: it may record the names that it matched
        renamings = [transform for transform in transforms if isinstance_by_name(transform, "WeightRenaming")]
        converters = [transform for transform in transforms if isinstance_by_name(transform, "WeightConverter")]
        conversions: list[WeightConversion] = []
        inputs_by_target: dict[str, dict[str, list[str]]] = {}  # first target name -> source pattern -> names
        for name in sorted(names, key=dot_natural_key):
            renamed, pattern = rename_source_key(name, renamings, converters)
            target = self.resolve_base_prefix(renamed)
            if self.get_shape(target) is None:
                renamed = name
                pattern = None
                target = self.resolve_base_prefix(name)
            if pattern is not None:
                inputs_by_target.setdefault(target, {}).setdefault(pattern, []).append(name)
            elif self.get_shape(target) is not None:
                conversions.append(WeightConversion([[name]], [target], is_renamed=renamed != name))
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for target, inputs in inputs_by_target.items():
            first_pattern = next(iter(inputs))
            conversions.append(self._bind_converter(by_pattern[first_pattern], target, inputs))
        return conversions

    def _bind_converter(self, converter: Any, target: str, inputs: Mapping[str, list[str]]) -> WeightConversion:
        """Build the conversion that applies `converter` to `inputs` (names by pattern), with first output `target`."""

        def convert(tensors: Mapping[str, Any]) -> dict[str, Any]:
            converter_copy = copy.deepcopy(converter)
            for pattern, names in inputs.items():
                for name in names:
                    converter_copy.add_tensor(target, name, pattern, tensors[name])
            results = converter_copy.convert(target, model=self, config=self._model.config)
            return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

        first_pattern, *other_patterns = converter.target_patterns
        prefix, _, suffix = target.partition(first_pattern)
        targets = [target, *(prefix + pattern + suffix for pattern in other_patterns)]
        source_groups = [inputs[pattern] for pattern in converter.source_patterns if pattern in inputs]
        return WeightConversion(source_groups, targets, convert)

    def get_parameter(self, name: str) -> Any:
        """Return a meta tensor with the shape of the model's tensor `name`.

        This is the only model method that a converter calls. The real model is not passed, as wrappers change its
        names.
        """
        shape = self.get_shape(name)
        if shape is None:
            raise LookupError(f"the model has no tensor named {name!r}")
        return torch.empty(shape, device="meta")
