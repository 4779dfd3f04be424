"""The tokenizer of a live model, by which `load` aligns a source's token rows.

A model object has no tokenizer. Either the user passes it, or it is in the directory that `from_pretrained` read. That
directory may have been rewritten, or the model given another vocabulary. So its tokenizer is trusted only once the
model's embedding has been found equal to the stored one.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.directory import FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.tokenizer import (
    TokenIds,
    find_tokenizer_files,
    format_token,
    has_readable_vocabulary,
    read_token_ids,
)
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.edits.value_transfer.planning import RowAligner
from ckptsurgeon.edits.vocabulary.alignment import TokenAligner, VocabularyPair, has_same_token_ids
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits
from ckptsurgeon.errors import SurgeryError
from ckptsurgeon.formats.table import open_address
from ckptsurgeon.libraries.tokenizers_api import find_source_directory
from ckptsurgeon.libraries.transformers_api import get_token_embedding
from ckptsurgeon.model.structure.view import get_tensor_owner
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.segments import iter_prefixes
from ckptsurgeon.numerics.casting import cast_lazy_tensor
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.tensors.lazy import LazyTensor, Shape


class _VerifiedTokenizer(NamedTuple):
    token_ids: TokenIds
    embedding_shape: Shape


# A load changes the rows that verify a tokenizer. Without this record, a second load would differ from the first.
_verified_tokenizers: WeakKeyDictionary[nn.Module, _VerifiedTokenizer] = WeakKeyDictionary()


def build_row_aligner(destination: ModelDestination, source: Index, tokenizer: Any) -> RowAligner | None:
    """Build the `align_rows` function for loading `source`. `tokenizer` is the argument of `load`, and may be None."""
    if tokenizer is None and source.directory is None:
        return None
    if tokenizer is None:
        return TokenAligner(source, _DirectoryTokenizer(destination).find_vocabularies).align_rows
    if not hasattr(tokenizer, "get_vocab"):
        raise SurgeryError(
            f"tokenizer must be a tokenizer object with a get_vocab method, got {type(tokenizer).__name__}.",
            "Pass the result of AutoTokenizer.from_pretrained.",
        )
    if not any(has_readable_vocabulary(RowEdits(source, part).tokenizer_files) for part in list_components(source)):
        raise SurgeryError(
            f"{source.label} has no tokenizer.json, vocab.json or vocab.txt, so its rows cannot be aligned by token.",
            "Pass a directory that contains its tokenizer, or omit tokenizer to copy the rows by index.",
        )

    @cache
    def read_vocabularies(model: RowEdits) -> VocabularyPair | None:
        if not has_readable_vocabulary(model.tokenizer_files):
            return None
        return VocabularyPair(dict(tokenizer.get_vocab()), model.read_current_ids())

    return TokenAligner(source, lambda _name, model, _is_resized: read_vocabularies(model)).align_rows


class _DirectoryTokenizer:
    """Finds the tokenizer in the directory that a transformers model in `destination` was loaded from."""

    def __init__(self, destination: ModelDestination) -> None:
        self._destination = destination
        self._find_cached_vocabularies = cache(self._find_model_vocabularies)

    def find_vocabularies(self, name: str, source: RowEdits, is_resized: bool) -> VocabularyPair | None:
        for prefix in iter_prefixes(name):
            model = self._destination.view.modules.get(prefix)
            directory = find_source_directory(model)
            if model is not None and directory is not None and has_readable_vocabulary(source.tokenizer_files):
                embedding_name = self._find_embedding_name(model) or name
                return self._find_cached_vocabularies(embedding_name, directory, source, is_resized)
        return None

    def _find_embedding_name(self, model: nn.Module) -> str | None:
        embedding = get_token_embedding(model)
        names = (f"{prefix}weight" for prefix, module in self._destination.view.modules.items() if module is embedding)
        return next(filter(self._destination.tensors.__contains__, names), None)

    def _find_model_vocabularies(
        self, embedding_name: str, directory: str, source: RowEdits, is_resized: bool
    ) -> VocabularyPair | None:
        """Return the vocabularies of `source` and of the model that has the tensor `embedding_name`."""
        embedding, _ = get_tensor_owner(embedding_name, self._destination.view.modules)
        shape = self._destination.tensors[embedding_name].shape
        verified = _verified_tokenizers.get(embedding)
        if verified is not None and verified.embedding_shape == shape:
            vocabularies = VocabularyPair(verified.token_ids, source.read_current_ids())
            return vocabularies if is_resized or _requires_alignment(vocabularies) else None
        files = _list_tokenizer_files(directory)
        if not has_readable_vocabulary(files) or (not is_resized and has_same_token_ids(files, source)):
            return None
        vocabularies = VocabularyPair(read_token_ids(files), source.read_current_ids())
        if not is_resized and not _requires_alignment(vocabularies):
            return None
        candidates = _list_stored_tensors(directory, shape)
        if self._has_same_values(embedding_name, candidates):
            _verified_tokenizers[embedding] = _VerifiedTokenizer(vocabularies.destination_ids, shape)
            return vocabularies
        # A model without values, or one that was sized for the source, does not use the directory's tokenizer.
        if not is_resized and not (candidates and self._destination.has_values(embedding_name)):
            return None
        token = vocabularies.find_moved_token()
        if token is None:
            return None
        raise SurgeryError(
            f"The tokenizers of {source.index.label} and of {directory}, which the model was built from, differ in "
            f"the id of {format_token(token)}. The model's token rows are not those of that directory, so its "
            "tokenizer is unknown.",
            "Pass the tokenizer that you use with the model, as in tokenizer=AutoTokenizer.from_pretrained(path).",
        )

    def _has_same_values(self, name: str, candidates: Iterable[LazyTensor]) -> bool:
        """Whether one of `candidates` has the values of the model's tensor `name`."""
        if not self._destination.has_values(name) or hasattr(self._destination.state[name], "device_mesh"):
            return False  # a sharded tensor cannot be read by one rank
        data = self._destination.tensors[name]
        floats = (candidate for candidate in candidates if candidate.dtype.kind == data.dtype.kind == "float")
        return any(has_same_bytes(cast_lazy_tensor(candidate, data.dtype, name), data) for candidate in floats)


def _requires_alignment(vocabularies: VocabularyPair) -> bool:
    """Whether the source does more than add or rename tokens, as a fine-tune renames its base's reserved tokens."""
    has_all_ids = set(vocabularies.source_ids.values()).issuperset(vocabularies.destination_ids.values())
    return not has_all_ids or vocabularies.find_moved_token() is not None


def _list_stored_tensors(directory: str, shape: Shape) -> list[LazyTensor]:
    with suppress(SurgeryError):  # the directory may have no weights
        return [entry.data for entry in open_address(directory).tensors.values() if entry.data.shape == shape]
    return []


def _list_tokenizer_files(directory: str) -> Mapping[str, FileOpener]:
    with suppress(OSError):
        files = {name: partial(LocalFile, os.path.join(directory, name)) for name in os.listdir(directory)}
        return find_tokenizer_files(files)
    return {}
