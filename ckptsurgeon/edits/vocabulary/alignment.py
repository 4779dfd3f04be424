"""Reorders a source's token rows to the destination's token ids, for `load`, `copy`, `merge` and `average`."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.tokenizer import (
    TokenIds,
    format_token,
    has_common_binary_vocabulary,
    has_readable_vocabulary,
    has_same_vocabulary_files,
    read_added_token_ids,
)
from ckptsurgeon.edits.value_transfer.planning import TransferPlan
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits
from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.numerics.casting import build_constant_tensor
from ckptsurgeon.numerics.slice_replacement import SliceReplacementTensor
from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.index_runs import split_into_runs
from ckptsurgeon.tensors.lazy import LazyTensor
from ckptsurgeon.text import format_count
lazy from ckptsurgeon.edits.value_transfer.shape_adaptation import copy_overlap
lazy from ckptsurgeon.tensors.index_select import IndexSelectTensor

_NO_ROW = -1


class VocabularyPair(NamedTuple):
    """The id of each token in the destination and in the source."""

    destination_ids: TokenIds
    source_ids: TokenIds

    def find_moved_token(self) -> str | None:
        """Return a token of the destination that has another id in the source."""
        items = self.destination_ids.items()
        return next((token for token, token_id in items if self.source_ids.get(token, token_id) != token_id), None)


class RowMask(NamedTuple):
    """The rows of a destination's tensor for which the source has a value."""

    dim: int
    has_source: Array


type VocabularyFinder = Callable[[str, RowEdits, bool], VocabularyPair | None]
"""Returns the vocabularies by which to align a tensor, or None to copy its rows by index.

Its arguments are the destination's tensor name, the source's model, and whether the tensor's shapes differ.
"""


class TokenAligner:
    """Aligns the token tensors of one transfer from `source`. Pass `align_rows` to `plan_transfer`.

    Attributes:
        row_masks: The mask of each aligned tensor for which the source lacks some rows.
    """

    def __init__(self, source: Index, find_vocabularies: VocabularyFinder) -> None:
        self.source = source
        self._find_source_model = _build_model_lookup(source)
        self._find_vocabularies = find_vocabularies
        self.row_masks: dict[str, RowMask] = {}

    @classmethod
    def build_for_checkpoints(cls, destination: Index, source: Index) -> TokenAligner:
        find_destination_model = _build_model_lookup(destination)
        cached_pairs = cache(_read_checkpoint_vocabularies)

        def find_vocabularies(name: str, source_model: RowEdits, is_resized: bool) -> VocabularyPair | None:
            model = find_destination_model(name)
            return None if model is None else cached_pairs(model, source_model, is_resized)

        return cls(source, find_vocabularies)

    def align_rows(self, plan: TransferPlan, name: str, source_name: str, data: LazyTensor) -> LazyTensor:
        """Return `data`, the source's value for the tensor `name`, with each token's row at the destination's id."""
        stored_name = plan.converted_source.origins.get(source_name, [source_name])[0]
        source_model = self._find_source_model(stored_name)
        target = plan.destination.tensors[name]
        if source_model is None or len(data.shape) != len(target.shape):
            return data
        if not source_model.may_have_token_rows(stored_name):
            return data
        is_resized = data.shape != target.shape
        vocabularies = self._find_vocabularies(name, source_model, is_resized)
        if vocabularies is None or (not is_resized and vocabularies.destination_ids == vocabularies.source_ids):
            return data
        dim = source_model.dims.get(stored_name)  # this may build the model
        if dim is None or not data.size or not target.size:
            return data
        rows = _map_rows(vocabularies, target.shape[dim], data.shape[dim])
        if np.array_equal(rows, np.arange(data.shape[dim])):
            return data
        plan.destination.quantized.validate_unquantized_names([name], plan.destination.names.label)
        note = _describe_alignment(vocabularies)
        if note not in plan.report.notes:
            plan.report.notes.append(note)
        aligned = IndexSelectTensor(data, dim, split_into_runs(rows.clip(min=0)))  # absent rows are masked below
        if rows.min() > _NO_ROW:
            return aligned
        if not plan.destination.has_values(name):
            raise SurgeryError(
                f"{plan.source.label} lacks rows of {escape_control_characters(name)}, which has no values to retain.",
                "Initialise the model first, as with reinit.",
            )
        self.row_masks[name] = RowMask(dim, rows != _NO_ROW)
        if aligned.shape != target.shape:  # another dimension differs too, and `on_mismatch` then applies to it
            target, _ = copy_overlap(target, build_constant_tensor(0, target.dtype, aligned.shape, name), name)
        return SliceReplacementTensor(target, aligned, dim, rows != _NO_ROW, name)


def _build_model_lookup(index: Index) -> Callable[[str], RowEdits | None]:
    """Return a function from a tensor name of `index` to its model, or to None if that model has no tokenizer."""
    models = {part.prefix: RowEdits(index, part) for part in list_components(index)} if index.directory else {}

    def find_model(name: str) -> RowEdits | None:
        model = models.get(name.partition(".")[0] + ".") or models.get("")
        return model if model and model.tokenizer_files else None

    return find_model


def has_same_token_ids(tokenizer_files: Mapping[str, FileOpener], model: RowEdits) -> bool:
    """Whether `tokenizer_files` are known to give the same ids as the tokenizer of `model`, without parsing either."""
    return (
        model.source_rows is None
        and has_same_vocabulary_files(tokenizer_files, model.tokenizer_files)
        and read_added_token_ids(tokenizer_files) == read_added_token_ids(model.tokenizer_files)
    )


def _read_checkpoint_vocabularies(destination: RowEdits, source: RowEdits, is_resized: bool) -> VocabularyPair | None:
    if not is_resized and destination.source_rows is None and has_same_token_ids(destination.tokenizer_files, source):
        return None
    models = (destination, source)
    if all(has_readable_vocabulary(model.tokenizer_files) for model in models):
        return VocabularyPair(destination.read_current_ids(), source.read_current_ids())
    edited = next((model for model in models if model.source_rows is not None), None)
    if edited is not None:
        unreadable = next(model for model in models if not has_readable_vocabulary(model.tokenizer_files))
        raise SurgeryError(
            f"The token rows of {edited.index.label} were edited, and cannot be aligned, since "
            f"{unreadable.index.label} has no tokenizer.json, vocab.json or vocab.txt.",
            "Combine the models before the step that edits the vocabulary.",
        )
    # Other row counts may mean another vocabulary, which is a mismatch of shapes.
    if is_resized and not has_common_binary_vocabulary(destination.tokenizer_files, source.tokenizer_files):
        return None
    return _pair_added_tokens(*(read_added_token_ids(model.tokenizer_files) for model in models))


def _pair_added_tokens(destination_ids: TokenIds, source_ids: TokenIds) -> VocabularyPair:
    """Pair the added tokens of two tokenizers whose other tokens are unknown, and so are matched by index.

    The source need not list a token that its model has too, such as `<s>`. That token is assumed to have the same id.
    """
    used_ids = set(source_ids.values())
    unlisted_ids = {token: token_id for token, token_id in destination_ids.items() if token_id not in used_ids}
    return VocabularyPair(destination_ids, unlisted_ids | source_ids)


def _map_rows(vocabularies: VocabularyPair, row_count: int, source_row_count: int) -> Array:
    """Return the source row of each of the destination's `row_count` rows, or `_NO_ROW`.

    A row without a token takes the source's row of the same index, unless that row belongs to another row's token.
    """
    destination_ids = np.fromiter(vocabularies.destination_ids.values(), np.int64)
    source_ids = np.fromiter(
        (vocabularies.source_ids.get(token, _NO_ROW) for token in vocabularies.destination_ids), np.int64
    )
    has_row = (destination_ids >= 0) & (destination_ids < row_count)
    rows = np.arange(row_count)
    rows[np.isin(rows, source_ids[has_row])] = _NO_ROW
    rows[destination_ids[has_row]] = source_ids[has_row]
    rows[(rows < 0) | (rows >= source_row_count)] = _NO_ROW
    return rows


def _describe_alignment(vocabularies: VocabularyPair) -> str:
    destination_ids, source_ids = vocabularies
    tokens_by_description = {
        "with another id in the source": [
            token for token, token_id in destination_ids.items() if source_ids.get(token, token_id) != token_id
        ],
        "not in the source": [token for token in destination_ids if token not in source_ids],
        "only in the source": [token for token in source_ids if token not in destination_ids],
    }
    details = [
        f"{format_count(len(tokens), 'token')} {description}, first {format_token(tokens[0])}"
        for description, tokens in tokens_by_description.items()
        if tokens
    ]
    return f"rows are aligned by token: {'; '.join(details) or 'only the spare rows differ'}"
