"""Narrows or extends a selection to the entries that an edit applies to, and decodes quantized weights."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ckptsurgeon.contents.entries import ValueEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.mirrors.search import MirrorSearch
from ckptsurgeon.contents.roles import OPTIMIZER_ROLES, TRAINING_ROLES, Role
from ckptsurgeon.contents.saved_optimizers import find_optimizer_prefix, find_optimizers
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.patterns import Pattern, expand_braces
from ckptsurgeon.names.quantization.weights import QuantizedWeight, QuantizedWeights
from ckptsurgeon.names.selectors import MatchKind, Names, Selection
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.numerics.dequantization import dequantize_fp8
from ckptsurgeon.tensors.dtypes import FLOAT32, DType
from ckptsurgeon.tensors.lazy import LazyTensor
lazy from ckptsurgeon.contents.quantized_weights import find_packed_layouts, read_packed_layout
lazy from ckptsurgeon.edits.dequantization.decoders import decode_packed_weight, is_decoder_installed
lazy from ckptsurgeon.names.quantization.packed_layouts import UnknownPackedLayoutError


def without_training_state(index: Index, selection: Selection, *, with_counters: bool = False) -> Selection:
    """Return `selection` without the optimizer state and callback scores that no selector matches explicitly.

    Arithmetic would corrupt a step count, so selecting an optimizer includes its counters only if `with_counters`.
    """
    selection = _without_unknown_state(index, selection)
    state = index.roles.find_names(*TRAINING_ROLES)
    if not state:
        return selection
    if with_counters and any(selection.selected.get(name) is MatchKind.NAMED for name in state):
        state = index.roles.find_names(Role.CALLBACK_SCORE)
    selected = {name: kind for name, kind in selection.selected.items() if name not in state or kind is MatchKind.NAMED}
    if selected:
        return Selection(selected, selection.excluded)
    if Role.OPTIMIZER_STATE in map(state.get, selection.selected):
        advice = (
            f"To edit an optimizer's tensors, select them explicitly, as with {format_option('only', 'is:optimizer')}."
        )
    else:
        advice = "To edit a counter or a score, pass its full name."
    raise SurgeryError(
        f"The selection in {index.label} contains only training state, which this edit skips: "
        f"{format_name_list(selection.selected)}.",
        advice,
    )


def find_unknown_optimizers(index: Index) -> list[str]:
    """Return the current names of all entries of optimizers that do not use torch's state_dict structure."""
    return _find_derived_entries(index, index.get_analysis(MirrorSearch).list_optimizer_entries())


def _find_derived_entries(index: Index, origins: Collection[str]) -> list[str]:
    lineages = index.lineages if origins else {}
    return [name for name, lineage in lineages.items() if any(origin in origins for origin in lineage.original_names)]


def _without_unknown_state(index: Index, selection: Selection) -> Selection:
    """Return `selection` without optimizer-like state of unknown structure, unless only that is selected."""
    state = set(_find_derived_entries(index, index.get_analysis(MirrorSearch).state_names))
    if not state or all(name in state or name not in index.tensors for name in selection.selected):
        return selection
    return Selection({name: kind for name, kind in selection.selected.items() if name not in state}, selection.excluded)


def select_float_tensors(index: Index, selection: Selection) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the selected float and complex weights, and the reason for skipping each other selected tensor."""
    weight_names = without_training_state(index, selection).selected
    floats = {}
    skipped = {}
    for name, entry in index.tensors.items():
        if name in weight_names and entry.data.dtype.is_inexact:
            floats[name] = entry.data
        elif name in weight_names:
            skipped[name] = f"{entry.data.dtype} is not a floating-point dtype"
        elif name in selection.selected:
            skipped[name] = "training state"
    return floats, skipped


def select_plain_tensors(index: Index, selection: Selection) -> dict[str, LazyTensor]:
    """Return the tensors of `selection`, without training state. Raises if it excludes only some names of a tie."""
    tensors = get_plain_tensors(index, list(without_training_state(index, selection).selected))
    selection.validate_no_split_ties(index.find_ties(selection.excluded))
    return tensors


def get_plain_tensors(index: Index, names: Sequence[str]) -> dict[str, LazyTensor]:
    """Return the tensors in `names`. Raises if there is no tensor, or if a tensor is quantized, sparse or opaque."""
    index.roles.quantized.validate_unquantized_names(names, index.label)
    tensors = {name: index.tensors[name].data for name in names if name in index.tensors}
    unsupported = find_special_tensors(index, names)
    for name, data in tensors.items():
        if data.dtype.kind == "opaque" and "float8" not in data.dtype.name:
            unsupported.append(name)
    if unsupported or not tensors:
        raise SurgeryError(
            f"{format_name_list(unsupported or names)} cannot be reshaped or used in arithmetic: "
            "this edit supports only plain tensors."
        )
    return tensors


def find_special_tensors(index: Index, names: Iterable[str]) -> list[str]:
    """Return the `names` of tensors that can be copied but not computed on, such as sparse tensors."""
    entries = ((name, index.entries[name]) for name in names)
    return [name for name, entry in entries if isinstance(entry, ValueEntry) and entry.tensor_kind]


def find_matched_paths(names: Names, selector: str) -> list[str]:
    """Return the paths that `selector` itself matches, such as `h.0` for `h.{i}`, without the names below them."""
    if selector in names.paths:
        return [selector]
    patterns = [Pattern(text) for text, _ in expand_braces(selector)]
    paths = [name[: match.end] for pattern in patterns for name, _, match in names.iter_pattern_matches(pattern)]
    if not paths:
        raise names.build_no_match_error(selector)
    return list(dict.fromkeys(paths))


def find_implicitly_matched_state(index: Index, names: Collection[str]) -> set[str]:
    """Return the optimizer entries in `names` that a pattern for weights matched only implicitly.

    `*.2.*` also matches `optimizer.state.2.exp_avg`, and `*.head` the state of an optimizer that is keyed by name. The
    caller skips those entries, since the save propagates the edit to them. A match is explicit if it covers the
    entire optimizer, or if `names` maps names to their kinds of match and one of them is `MatchKind.NAMED`.
    """
    state = index.roles.find_names(*OPTIMIZER_ROLES)
    if not state or all(name in state for name in names):
        return set()
    optimizer_prefixes = {optimizer.prefix for optimizer in find_optimizers(index.entries)}
    names_by_optimizer = defaultdict(list)
    for name in state:
        names_by_optimizer[find_optimizer_prefix(name, optimizer_prefixes)].append(name)
    implicit_state: set[str] = set()
    for prefix in optimizer_prefixes:
        matched = [name for name in names_by_optimizer[prefix] if name in names]
        is_explicit = isinstance(names, Mapping) and any(names[name] is MatchKind.NAMED for name in matched)
        if len(matched) < len(names_by_optimizer[prefix]) and not is_explicit:
            implicit_state.update(matched)
    return implicit_state


def with_quantization_groups(quantized: QuantizedWeights, selection: Selection) -> Selection:
    """Return `selection` extended to all tensors of each quantized weight whose codes or scales it selects."""
    selected = dict(selection.selected)
    for weight in quantized.weights:
        required_names = (weight.codes, *weight.scales)
        if not any(name in selected for name in required_names):
            continue
        for name in required_names:
            if name in selection.excluded:
                raise build_partial_weight_error(weight, name)
        for name in weight.names:
            if name not in selection.excluded:
                selected.setdefault(name, MatchKind.INDIRECT)
    return Selection(selected, selection.excluded)


def build_partial_weight_error(weight: QuantizedWeight, name: str) -> SurgeryError:
    """Build the error for an edit that would separate `name` from the other tensors of the quantized `weight`."""
    alternative = f", or dequantize it first with {weight.dequantization_step}" if weight.dequantization_step else ""
    return SurgeryError(
        f"{escape_control_characters(name)} is a part of one {weight.kind} weight: {format_name_list(weight.names)}.",
        f"Select either all of its tensors or none{alternative}.",
    )


def dequantize_weight(index: Index, name: str, dtype: DType | None = None) -> LazyTensor:
    """Return the values of the quantized weight whose codes are `name`. Raises if its format is not supported.

    By default, FP8 is decoded to float32, and a packed weight to the dtype that its library returns.
    """
    weight = index.roles.quantized[name]
    tensors = index.tensors
    if weight.is_scaled:
        return dequantize_fp8(tensors[name].data, tensors[weight.scales[0]].data, weight.block, dtype or FLOAT32, name)
    if weight.packing is None or name != weight.codes:
        raise weight.build_error(index.label)
    try:
        values = decode_packed_weight(read_packed_layout(index, weight))
    except UnknownPackedLayoutError as error:
        raise weight.build_error(index.label, str(error)) from None
    return cast_lazy_tensor(values, dtype or values.dtype, name, selector="")


def dequantize_measurable_weights(index: Index) -> dict[str, LazyTensor]:
    """Return the values of each quantized weight that is supported and whose library is installed, by its codes."""
    weights = index.roles.quantized.weights
    if not weights:
        return {}
    names = [weight.codes for weight in weights if weight.is_scaled]
    names += [name for name, layout in find_packed_layouts(index, weights).items() if is_decoder_installed(layout)]
    return {name: dequantize_weight(index, name) for name in names}


def get_numeric_tensors(index: Index) -> dict[str, LazyTensor]:
    """Return the numeric tensors, with quantized weights decoded. Codes that cannot be decoded are omitted."""
    values = {name: entry.data for name, entry in index.tensors.items() if entry.data.dtype.kind != "opaque"}
    for weight in index.roles.quantized.weights:
        values.pop(weight.codes, None)
    return values | dequantize_measurable_weights(index)
