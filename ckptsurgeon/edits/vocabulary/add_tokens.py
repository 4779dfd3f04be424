"""The add-tokens command, which extends a model's tokenizer, embedding, head and config together."""

import copy
from collections import Counter
from collections.abc import Sequence
from functools import partial

from ckptsurgeon.contents.changes import ConfigSet, ValueChange
from ckptsurgeon.contents.components import iter_config_sections, list_components, with_component_config
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.selection import get_plain_tensors
from ckptsurgeon.edits.shapes.arguments import TargetSize
from ckptsurgeon.edits.shapes.per_tensor import apply_edit_to_tensors
from ckptsurgeon.edits.shapes.resize import create_zero_rows, resize_tensor
from ckptsurgeon.edits.vocabulary.renumbering import update_token_ids
from ckptsurgeon.edits.vocabulary.required_ids import find_timestamp_block
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits, record_tokenizer_update
from ckptsurgeon.edits.vocabulary.token_tensors import VOCABULARY_SIZE_KEY
from ckptsurgeon.edits.vocabulary.tokenizer_edit import TokenizerEdit
from ckptsurgeon.errors import SurgeryError, translate_parse_errors
from ckptsurgeon.names.folding import format_name_list
from ckptsurgeon.names.selectors import MatchKind, Selection
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.tensors.slicing import concatenate_lazy_tensors, narrow_lazy_tensor

_MAX_LISTED_TOKENS = 8


def add_tokens(index: Index, tokens: Sequence[str], *, special: bool) -> Index:
    """Add `tokens` to each model of `index` that has a tokenizer."""
    _validate_tokens(tokens)
    index = update_token_ids(index)
    all_edits = [RowEdits(index, component) for component in list_components(index)]
    edits_with_tokenizer = [edits for edits in all_edits if edits.tokenizer_files and edits.dims]
    if not edits_with_tokenizer:
        raise SurgeryError(
            f"{index.label} has no model with both a tokenizer and a row for each token.",
            "Pass a model's directory that contains its tokenizer files. To add rows only, resize config.vocab_size.",
        )
    for edits in edits_with_tokenizer:
        index = _add_model_tokens(index, edits, tokens, special)
    return record_tokenizer_update(index)


def _validate_tokens(tokens: Sequence[str]) -> None:
    if not tokens:
        raise SurgeryError("add-tokens requires at least one token.")
    for token in tokens:
        if not isinstance(token, str) or not token or any("\ud800" <= character <= "\udfff" for character in token):
            raise SurgeryError(
                f"{token!r} is not a token: expected a non-empty Unicode string.",
                "Pass each token as an argument of its own.",
            )
    token, token_count = Counter(tokens).most_common(1)[0]
    if token_count > 1:
        raise SurgeryError(f"The token {token!r} is passed {token_count} times.", "Pass each token once.")


def _add_model_tokens(index: Index, edits: RowEdits, tokens: Sequence[str], special: bool) -> Index:
    tokenizer = TokenizerEdit(edits)
    files = tokenizer.files
    old_ids = files.token_ids
    existing_tokens = [token for token in tokens if token in old_ids]
    if existing_tokens:
        raise SurgeryError(
            f"The tokenizer of {files.label} already has {_describe_ids(existing_tokens, old_ids)}.",
            "Pass only new tokens.",
        )
    first_id = max(files.tokens, default=-1) + 1
    added_ids = {token: token_id for token_id, token in enumerate(tokens, first_id)}
    index = _add_rows(index, edits, first_id, first_id + len(tokens))
    with translate_parse_errors(files.label, "its tokenizer"):
        files.add_tokens(dict(enumerate(tokens, first_id)), special=special)
        # Whisper's tokenizer treats each id after its last declared special token as a timestamp.
        if special and not find_timestamp_block(edits):
            files.declare_special_tokens(tokens)
    index = tokenizer.apply_verified_edit(index, None, added_ids)
    return index.with_report(Report(notes=[f"added {_describe_ids(tokens, added_ids)}"]))


def _describe_ids(tokens: Sequence[str], token_ids: dict[str, int]) -> str:
    text = ", ".join(f"{token!r} as id {token_ids[token]}" for token in tokens[:_MAX_LISTED_TOKENS])
    hidden_count = len(tokens) - _MAX_LISTED_TOKENS
    return f"{text} and {hidden_count:,} more" if hidden_count > 0 else text


def _add_rows(index: Index, edits: RowEdits, first_id: int, stop_id: int) -> Index:
    """Set the rows `first_id:stop_id` of each token tensor to the mean of the earlier rows, growing it if necessary.

    A new token's logit is then the mean of the old logits, so greedy decoding never selects it before training.
    """
    dims = edits.dims
    tensors = get_plain_tensors(index, list(dims))
    row_counts = {data.shape[dims[name]] for name, data in tensors.items()}
    if len(row_counts) > 1:
        raise SurgeryError(
            f"{format_name_list(dims)} have different numbers of rows: {', '.join(map(str, sorted(row_counts)))}.",
            "add-tokens requires the same rows in the embedding and the head.",
        )
    row_count = row_counts.pop()
    if first_id < row_count:
        spare_rows = range(first_id, min(stop_id, row_count))
        values = {name: _fill_spare_rows(name, data, dims[name], spare_rows) for name, data in tensors.items()}
        index = index.with_data(values, ValueChange.BLENDED)  # the optimizer state of the other rows stays valid
    if stop_id > row_count:
        for dim in set(dims.values()):
            selection = Selection({name: MatchKind.NAMED for name in dims if dims[name] == dim}, {})
            resize = partial(resize_tensor, new_size=TargetSize(stop_id, is_relative=False), dim=dim)
            index = apply_edit_to_tensors(
                index, selection, partial(resize, fill=None), partial(resize, fill=create_zero_rows)
            )
    return _with_vocabulary_size(index, edits, max(row_count, stop_id))


def _fill_spare_rows(name: str, data: LazyTensor, dim: int, rows: range) -> LazyTensor:
    token_rows = narrow_lazy_tensor(data, dim, 0, rows.start)
    extended = resize_tensor(name, token_rows, TargetSize(rows.stop, is_relative=False), dim, fill=None)
    if rows.stop == data.shape[dim]:
        return extended
    return concatenate_lazy_tensors(
        [extended, narrow_lazy_tensor(data, dim, rows.stop, data.shape[dim] - rows.stop)], dim
    )


def _with_vocabulary_size(index: Index, edits: RowEdits, size: int) -> Index:
    config = copy.deepcopy(dict(edits.after.config or {}))
    old_sections = dict(iter_config_sections(edits.before.config or {}))
    keys = []
    for path, section in iter_config_sections(config):
        if old_sections.get(path, section).get(VOCABULARY_SIZE_KEY) == edits.old_size:
            section[VOCABULARY_SIZE_KEY] = size
            keys.append(edits.component.prefix + path + VOCABULARY_SIZE_KEY)
    if not keys:  # an empty record would mean that the whole config was replaced
        return index
    return index.with_changes(
        ConfigSet(keys), config=with_component_config(index, edits.component.prefix, config).config
    )
