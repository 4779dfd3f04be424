"""The edits of a model's token rows that its tokenizer and its special token ids do not reflect yet."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ckptsurgeon.contents.changes import AdapterMerged, Change
from ckptsurgeon.contents.components import get_component_index
from ckptsurgeon.contents.config.keys import find_vocabulary_sizes
from ckptsurgeon.contents.directory import Component, FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.index_tracing import SourceIndices, invert_indices, trace_lineage
from ckptsurgeon.contents.tokenizer import VOCABULARY_FILE, TokenIds, find_tokenizer_files, read_token_ids
from ckptsurgeon.edits.vocabulary.token_tensors import (
    find_input_embeddings,
    find_token_dims,
    find_vocabulary_size,
    has_token_tensor_name,
)
from ckptsurgeon.errors import SurgeryError, format_option
from ckptsurgeon.names.folding import format_name_list
lazy from ckptsurgeon.contents.config.architecture import try_build_architecture


@dataclass(eq=False, repr=False)
class TokenizerUpdated(Change):
    """The tokenizers and the special token ids were updated with the rows, which gave the checkpoint `baseline`."""

    baseline: Index  # without change records


def record_tokenizer_update(index: Index) -> Index:
    """Return `index` with a record that its token ids match its rows, so that only later edits are propagated."""
    return index.with_changes(TokenizerUpdated(replace(index, changes=(), unedited=None)))


def find_adapter_tokenizer(index: Index) -> Mapping[str, FileOpener] | None:
    """Return the files of the last merged adapter with a tokenizer, which replaces the base model's tokenizer."""
    for change in reversed(index.changes):
        if isinstance(change, AdapterMerged) and any(map(VOCABULARY_FILE.fullmatch, change.directory.files)):
            return change.directory.files
    return None


class RowEdits:
    """The token rows of one model of a checkpoint, and their edits since its tokenizer was last updated.

    Attributes:
        index: The checkpoint, with only the change records since that update.
        before: The model at that update, or as it was opened. Its names lack the component's prefix.
        after: The edited model. Its names lack the component's prefix.
        directory_files: The files that include the tokenizer that the output will have.
        tokenizer_files: The files of that tokenizer, by base name.
    """

    def __init__(self, index: Index, component: Component) -> None:
        self.component = component
        self.index = index
        self._old_prefix = component.original_prefix
        for change_count, change in enumerate(index.changes, 1):
            if isinstance(change, TokenizerUpdated):
                self.index = replace(index, unedited=change.baseline, changes=index.changes[change_count:])
                self._old_prefix = component.prefix
        self.before = get_component_index(self.index.original, self._old_prefix)
        self.after = get_component_index(index, component.prefix)
        self.directory_files = find_adapter_tokenizer(index) or (index.directory.files if index.directory else {})
        self.tokenizer_files = find_tokenizer_files(self.directory_files, component.directory)

    @cached_property
    def old_size(self) -> int:
        """The vocabulary size before the edits, or 0 if the model has no vocabulary."""
        return find_vocabulary_size(self.before) or 0

    @cached_property
    def dims(self) -> dict[str, int]:
        """Maps each tensor of the checkpoint that has a row for each token to the dimension of those rows."""
        old_dims = find_token_dims(self.before)
        dims = {}
        for name, shape in self.after.shapes.items():
            old_name = self._get_old_name(self.component.prefix + name)
            if old_name in old_dims and len(shape) == len(self.before.shapes[old_name]):
                dims[self.component.prefix + name] = old_dims[old_name]
            elif old_name is None and shape and has_token_tensor_name(name):
                dims[self.component.prefix + name] = 0
        return dims

    @property
    def model_config(self) -> Any:
        """The transformers config object before the edits, or None if transformers cannot build the model."""
        architecture = try_build_architecture(self.before)
        return architecture.model.config if architecture and architecture.conversions is not None else None

    @cached_property
    def _source_rows_by_name(self) -> dict[str, SourceIndices | None]:
        """The result of `_trace_rows` for each token tensor, except inserted ones, whose order the user has chosen."""
        if not any(self._may_have_edited_rows(self.component.prefix + name) for name in self.after.tensors):
            return {}
        return {name: self._trace_rows(name, dim) for name, dim in self.dims.items() if self._get_old_name(name)}

    @cached_property
    def source_rows(self) -> SourceIndices | None:
        """The old index of each row, or None if no row has moved or been removed.

        If the tensors disagree and there is no tokenizer to reject that, the input embedding decides.
        """
        names = [name for name, rows in self._source_rows_by_name.items() if rows is not None]
        if names and len(names) < len(self._source_rows_by_name) and not self.tokenizer_files:
            embeddings = find_input_embeddings(self.before)
            names = [name for name in names if self._get_old_name(name) in embeddings]
        return self._source_rows_by_name[names[0]] if names else None

    def validate_equal_rows(self) -> None:
        """Raise unless the edits have given all token tensors the same rows."""
        other_names = [name for name, rows in self._source_rows_by_name.items() if rows != self.source_rows]
        if other_names:
            names = [name for name in self._source_rows_by_name if name not in other_names]
            raise SurgeryError(
                f"The edits give {format_name_list(names)} other rows than {format_name_list(other_names)}, "
                "so no tokenizer can match them all.",
                "Edit config.vocab_size instead, which selects every tensor with a row for each token. "
                f"To leave the tokenizer of {self.index.label} unchanged, use {format_option('keep_config')}.",
            )

    @cached_property
    def new_ids(self) -> dict[int, int]:
        """The new index of each retained row, by its old index. Empty if no row has moved or been removed."""
        return invert_indices(self.source_rows or [])

    def read_current_ids(self) -> TokenIds:
        """Return the current row of each token that the edits have not removed."""
        token_ids = read_token_ids(self.tokenizer_files)
        if self.source_rows is None:
            return token_ids
        return {token: self.new_ids[token_id] for token, token_id in token_ids.items() if token_id in self.new_ids}

    def _get_old_name(self, name: str) -> str | None:
        original_name = self.index.lineages[name].original_name
        return original_name and original_name.removeprefix(self._old_prefix)

    def may_have_token_rows(self, name: str) -> bool:
        """Whether the checkpoint's tensor `name` may be in `dims`. Unlike `dims`, this builds no model."""
        old_name = self._get_old_name(name) or name
        return has_token_tensor_name(old_name) or not self._declared_sizes.isdisjoint(
            self.before.shapes.get(old_name, ())
        )

    @cached_property
    def _declared_sizes(self) -> set[int]:
        return set(find_vocabulary_sizes(self.before.config or {}).values())

    def _may_have_edited_rows(self, name: str) -> bool:
        return any(map(callable, self.index.lineages[name].steps)) and self.may_have_token_rows(name)

    def _trace_rows(self, name: str, dim: int) -> SourceIndices | None:
        """Return the old index of each row of `name`, or None if the edits have at most appended rows."""
        old_name = self._get_old_name(name)
        if old_name is None or not self._may_have_edited_rows(name):
            return None
        old_shape = self.before.shapes[old_name]
        rows = trace_lineage(name, self.index.lineages[name], old_shape, self.index.shapes[name], dim)
        return None if rows is None or rows[: old_shape[dim]] == list(range(old_shape[dim])) else rows
