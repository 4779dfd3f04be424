"""Validation of configs whose model no installed library can build."""

from collections.abc import Iterator, Mapping

from ckptsurgeon.contents.components import iter_config_sections
from ckptsurgeon.contents.config.architecture import get_weight_shapes
from ckptsurgeon.contents.config.keys import find_module_counts, find_vocabulary_sizes, flatten_settings, is_size_key
from ckptsurgeon.contents.index import Index
from ckptsurgeon.errors import escape_control_characters, format_option, format_step
from ckptsurgeon.names.conventions import is_token_embedding
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.layers import find_layer_numbers, parse_layer, strip_layer_prefix
from ckptsurgeon.propagation.config.labels import get_label_count, trace_classifier_rows
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.validation.violation import Violation

type WeightShapes = Mapping[str, Shape | None]


def find_structural_problems(index: Index) -> list[str]:
    """Describe the layer counts, per-layer lists and vocabulary size in the config that contradict `index`."""
    return _describe_layer_count_problems(index) + _describe_vocabulary_problems(index)


def _describe_layer_count_problems(index: Index) -> list[str]:
    config = index.config or {}
    problems = []
    max_length = max(map(len, find_layer_numbers(index.tensors).values()), default=None)
    for key, count in find_module_counts(config).items():
        if key.endswith(("hidden_layers", "n_layer", "n_layers")) and max_length is not None and count > max_length:
            problems.append(f"config.{key} is {count}, but no list of layers has more than {max_length}")
    for path, section in iter_config_sections(config):
        layer_types = section.get("layer_types")
        layer_count = section.get("num_hidden_layers")
        if isinstance(layer_types, list) and type(layer_count) is int and len(layer_types) != layer_count:
            problems.append(f"config.{path}layer_types has {len(layer_types)} items for {layer_count} layers")
    return problems


def _describe_vocabulary_problems(index: Index) -> list[str]:
    problems = []
    vocabulary_size = find_vocabulary_sizes(index.config or {}).get("vocab_size", 0)
    for name, shape in get_weight_shapes(index).items():
        has_token_rows = is_token_embedding(name) or name.endswith("lm_head.weight")
        if has_token_rows and shape and len(shape) == 2 and max(shape) < vocabulary_size:
            problems.append(f"{escape_control_characters(name)} is {shape}, but config.vocab_size is {vocabulary_size}")
    return problems


def find_unverifiable_change_violations(edit: ModelEdit) -> Iterator[Violation]:
    """Yield a violation if `edit` changes shapes other than by the layer count, vocabulary size or label count."""
    if edit.has_new_config:
        return
    expected = _predict_shapes(edit)
    actual = get_weight_shapes(edit.after)
    changed = [name for name in {**expected, **actual} if expected.get(name, "") != actual.get(name, "")]
    changed += [f"config.{key}" for key in _find_changed_size_keys(edit)]
    if not changed:
        return
    alternative = f"pass a new config with {format_option('config', 'FILE')}"
    if edit.prefix:
        alternative = (
            f"combine that option with steps such as {format_step('set', f'config.{edit.prefix}KEY', 'VALUE')}"
        )
    yield Violation(
        f"The config may no longer describe {edit.after.label}: {format_name_list(changed)} changed, "
        "and no installed library can build its model for validation.",
        f"If the config still matches, pass {format_option('keep_config')}. Otherwise {alternative}.",
    )


def _predict_shapes(edit: ModelEdit) -> WeightShapes:
    """Return the input shapes, adjusted to the edited config's vocabulary size, label count and layer counts."""
    new_settings = flatten_settings(edit.after.config or {})
    new_sizes = {
        size: new_settings.get(key, size) for key, size in find_vocabulary_sizes(edit.before.config or {}).items()
    }
    shapes = {
        name: shape and tuple(new_sizes.get(size, size) for size in shape)
        for name, shape in get_weight_shapes(edit.before).items()
    }
    return _apply_layer_counts(edit, _apply_label_count(edit, shapes))


def _apply_label_count(edit: ModelEdit, shapes: WeightShapes) -> WeightShapes:
    modules = {name.rpartition(".")[0] for name in trace_classifier_rows(edit)}
    label_count = get_label_count(edit.after.config or {}) or 0
    return {
        name: (label_count, *shape[1:]) if shape and name.rpartition(".")[0] in modules else shape
        for name, shape in shapes.items()
    }


def _apply_layer_counts(edit: ModelEdit, shapes: WeightShapes) -> WeightShapes:
    """Remove the layers past each new count. An added layer must have the shapes of the last one."""
    old_counts = find_module_counts(edit.before.config or {}).values()
    lists_by_prefix = {layers.prefix: layers for layers in edit.layer_lists if layers.old_count in old_counts}
    predicted = {}
    for name, shape in shapes.items():
        prefix, number = parse_layer(name) or (None, 0)
        if prefix is None or prefix not in lists_by_prefix:
            predicted[name] = shape
            continue
        layers = lists_by_prefix[prefix]
        new_count = len(layers.source_numbers)
        stop = new_count if number == layers.old_count - 1 else min(number + 1, new_count)
        predicted |= {f"{prefix}{new_number}.{strip_layer_prefix(name)}": shape for new_number in range(number, stop)}
    return predicted


def _find_changed_size_keys(edit: ModelEdit) -> list[str]:
    """Find the changed keys that may set a dimension or a tie, except the keys that `_predict_shapes` handles."""
    old_config = edit.before.config or {}
    new_settings = flatten_settings(edit.after.config or {})
    predicted_keys = find_module_counts(old_config) | find_vocabulary_sizes(old_config)
    dimensions = [size for shape in get_weight_shapes(edit.before).values() for size in shape or ()]
    return [
        key
        for key, value in flatten_settings(old_config).items()
        if new_settings.get(key) != value
        and key not in predicted_keys
        and (key.endswith("tie_word_embeddings") or (is_size_key(key) and value in dimensions))
    ]
