"""An edit of a tokenizer, which is loaded in its libraries and compared with the original before it is applied.

A class of transformers may hard-code ids, add tokens of its own, or ignore tokenizer.json. The files do not show that.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count, takewhile

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.tokenizer import TokenIds, find_tokenizer_directory
from ckptsurgeon.edits.vocabulary.row_edits import RowEdits, find_adapter_tokenizer
from ckptsurgeon.edits.vocabulary.tokenizer_files import TOKENIZER_JSON, TokenizerFiles
from ckptsurgeon.errors import SurgeryError, translate_parse_errors
from ckptsurgeon.libraries.tokenizers_api import LoadedTokenizer, TokenizerLoadError, load_token_ids, load_tokenizer
from ckptsurgeon.text import truncate_middle

_MAX_CAUSE_LENGTH = 200


class TokenizerEdit:
    """One edit of the tokenizer of `edits`. Modify `files`, and then call `apply_verified_edit`."""

    def __init__(self, edits: RowEdits) -> None:
        self.edits = edits
        self.files = TokenizerFiles(edits.tokenizer_files, edits.after.label)

    @property
    def original(self) -> LoadedTokenizer | None:
        """The unedited tokenizer, or None if transformers cannot load it."""
        # Loading takes seconds for a large vocabulary, and both `add_required` and the save need the result.
        loaded_tokenizers = self.edits.index.get_analysis(_create_tokenizer_cache)
        key = (self.edits.component.prefix, *self.files.original_contents.items())
        if key not in loaded_tokenizers:
            loaded_tokenizers[key] = None
            if self.edits.model_config is not None:
                with suppress(TokenizerLoadError):
                    loaded_tokenizers[key] = load_tokenizer(self.files.original_contents, self.edits.model_config)
        return loaded_tokenizers[key]

    def apply_verified_edit(self, index: Index, new_ids: Mapping[int, int] | None, added_ids: TokenIds) -> Index:
        """Return `index` with the edited files. Raises unless the libraries give each token its intended id.

        Args:
            index: The checkpoint that contains the tokenizer.
            new_ids: The new id of each retained token, by its old id. None if all ids are unchanged.
            added_ids: The id of each new token.
        """
        if find_adapter_tokenizer(index) is not None:
            raise SurgeryError(
                f"The tokenizer of {index.label} comes from a merged adapter, and cannot be edited in the same pass.",
                "Save the merged model first, and then edit its vocabulary.",
            )
        with translate_parse_errors(self.files.label, "its tokenizer"):
            contents = self.files.serialize_files()
        try:
            self._verify_contents(contents, new_ids, added_ids)
        except TokenizerLoadError as error:
            raise self._build_error(f"it would not load ({truncate_middle(str(error), _MAX_CAUSE_LENGTH)})") from error
        directory = index.directory
        assert directory is not None
        path = find_tokenizer_directory(directory.files, self.edits.component.directory)
        old_contents = self.files.original_contents
        for name, content in contents.items():
            if content != old_contents.get(name):
                directory = directory.with_file(path + name, content)
        directory = directory.without_files([path + name for name in old_contents if name not in contents])
        return replace(index, directory=directory)

    def _verify_contents(
        self, contents: Mapping[str, bytes], new_ids: Mapping[int, int] | None, added_ids: TokenIds
    ) -> None:
        intended_ids = self.files.token_ids
        edited = self._load_edited_tokenizer(contents)
        if edited is None:
            if TOKENIZER_JSON in contents:
                actual_ids = load_token_ids(contents[TOKENIZER_JSON])
                self._compare_ids("the tokenizers library", intended_ids | actual_ids, intended_ids)
            return
        if new_ids is None and edited.token_ids == intended_ids:
            return
        original = self.original
        if original is None:
            self._compare_ids(edited.class_name, edited.token_ids, intended_ids)
            return
        expected_ids = original.token_ids
        if new_ids is not None:
            expected_ids = {token: new_ids[old_id] for token, old_id in expected_ids.items() if old_id in new_ids}
            self._compare_encodings(original, edited, new_ids)
        self._compare_ids(edited.class_name, edited.token_ids, expected_ids | added_ids)
        surplus_tokens = edited.token_ids.keys() - intended_ids.keys() - expected_ids.keys()
        if surplus_tokens:
            raise self._build_error(f"{edited.class_name} would add the token {min(surplus_tokens)!r}")

    def _load_edited_tokenizer(self, contents: Mapping[str, bytes]) -> LoadedTokenizer | None:
        """Return None if transformers can load neither `contents` nor the original files."""
        if self.edits.model_config is None:
            return None
        try:
            return load_tokenizer(contents, self.edits.model_config)
        except TokenizerLoadError:
            if self.original is not None:
                raise
            return None

    def _compare_ids(self, loader: str, actual_ids: TokenIds, expected_ids: TokenIds) -> None:
        for token, expected_id in expected_ids.items():
            if actual_ids.get(token) != expected_id:
                raise self._build_error(
                    f"{loader} would give {token!r} the id {actual_ids.get(token)}, but its row is {expected_id}"
                )

    def _compare_encodings(
        self, original: LoadedTokenizer, edited: LoadedTokenizer, new_ids: Mapping[int, int]
    ) -> None:
        for text, old_ids in original.encodings.items():
            if not new_ids.keys() >= set(old_ids):
                continue
            expected_ids = [new_ids[token_id] for token_id in old_ids]
            actual_ids = edited.encodings.get(text)
            if actual_ids != expected_ids:
                raise self._build_error(
                    f"{edited.class_name} would encode {text!r} as {actual_ids}, but its rows are {expected_ids}",
                    _suggest_fixed_ids(original, new_ids),
                )

    def _build_error(self, problem: str, advice: str = "") -> SurgeryError:
        return SurgeryError(f"The tokenizer of {self.files.label} cannot be updated: {problem}.", advice)


def _create_tokenizer_cache(_: Index) -> dict[object, LoadedTokenizer | None]:
    return {}


def _suggest_fixed_ids(original: LoadedTokenizer, new_ids: Mapping[int, int]) -> str:
    """Return advice if `new_ids` moves the special tokens with the lowest ids, which classes often hard-code."""
    leading_ids = list(takewhile(original.special_ids.__contains__, count()))
    if all(new_ids.get(token_id) == token_id for token_id in leading_ids):
        return ""
    return f"That class has fixed ids for its special tokens. Start the indices with 0..{leading_ids[-1]}."
