"""Planning which files of a directory, other than its weights and config, a save copies, updates or omits."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, count

from ckptsurgeon.contents.changes import AdapterMerged
from ckptsurgeon.contents.components import list_components
from ckptsurgeon.contents.directory import DirectoryInfo, FileOpener
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.tokenizer import CHAT_TEMPLATE_FILE, TOKENIZER_FILE, VOCABULARY_FILE
from ckptsurgeon.devices.equality import has_same_bytes
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.formats.format import SaveRequest
from ckptsurgeon.formats.huggingface.file_kinds import get_top_level_names, is_documentation_file
from ckptsurgeon.formats.huggingface.file_names import (
    find_adapter_files,
    get_weights_family,
    is_optimizer_file,
    is_sharded_state_file,
    is_training_file,
)
from ckptsurgeon.formats.huggingface.single_file import format_keep_optimizer_advice, invalidates_master_weights
from ckptsurgeon.formats.huggingface.weight_copies import find_tensor_files
from ckptsurgeon.formats.torch.writers import plan_file_in_input_format
from ckptsurgeon.libraries.peft_api import ADAPTER_CONFIG
from ckptsurgeon.storage import json_files
from ckptsurgeon.storage.file_reader import LocalFile, get_file_stamp
from ckptsurgeon.storage.local_directories import list_directory
from ckptsurgeon.storage.writer import Output, plan_raw_file
from ckptsurgeon.tensors.byte_sources import ByteSource
from ckptsurgeon.tensors.lazy import as_byte_tensor

_PROCESSOR_FILE = re.compile(r"(video_)?(pre)?processor_config\.json")
_MERGED_ADAPTER_DIRECTORY = "merged-adapter"


class OtherFilesPlan:
    """Plans the `outputs` to write, the `obsolete` files to delete, and `files_by_note` for the report."""

    def __init__(self, index: Index, request: SaveRequest) -> None:
        self.outputs: dict[str, Output] = {}
        self.obsolete: list[str] = []
        self.accounted_files: list[str] = []  # as in `PlannedSave`
        self.files_by_note: dict[str, Collection[str]] = {}
        self._index = index
        self._request = request
        self._directory = index.directory or DirectoryInfo([], {})
        self._tensor_files = find_tensor_files(index.original, self._directory)
        self._existing_files = list_directory(request.path)  # in the output directory, before the save
        self._retained_files = self._select_retained_files()  # the input's files that the output includes
        self._files_to_copy = self._select_files_to_copy()
        self._apply_file_edits()
        if not request.in_place:
            self._retain_existing_documents()
        if request.optimizer != "keep":
            self._validate_no_existing_training_state()
            self._validate_no_stale_training_state()
        for change in index.changes:
            if isinstance(change, AdapterMerged):
                self._copy_adapter_tokenizer(change.directory)
                self._exclude_merged_adapter(change.directory)
        self._validate_no_existing_adapter()
        self._plan_outputs()

    def _select_retained_files(self) -> dict[str, FileOpener]:
        files = self._directory.files
        copies = self._tensor_files.weight_copies
        weights_paths = set(chain.from_iterable(component.weight_paths for component in self._directory.components))
        training_files = []
        if self._request.weights_only:
            training_files += [name for name in files if is_training_file(name) and name not in weights_paths]
            training_files += chain.from_iterable(self._tensor_files.optimizers.values())
        if self._request.in_place:
            self.obsolete += training_files
            self.files_by_note["these training files are deleted"] = get_top_level_names(training_files)
            self.files_by_note["these files still contain the old weights"] = copies
        omitted_names = {*training_files, *chain.from_iterable(copies.values()), *weights_paths}
        return {name: opener for name, opener in files.items() if name not in omitted_names}

    def _select_files_to_copy(self) -> dict[str, FileOpener]:
        if not self._request.in_place:
            return dict(self._retained_files)
        # Only edited files need writing, and training files that were restored or that an earlier save replaced.
        stale_names = {
            name
            for name, source in self._directory.pinned_files.items()
            if not self._is_source_at_output_path(name, source)
        }
        stale_names.update(self._directory.edited_files)
        return {name: opener for name, opener in self._retained_files.items() if name in stale_names}

    def _plan_outputs(self) -> None:
        optimizers = self._directory.edited_optimizers
        edited_outputs = {name: plan_file_in_input_format(optimizer) for name, optimizer in optimizers.items()}
        for name, opener in self._files_to_copy.items():
            if name not in edited_outputs:
                self.outputs[name] = plan_raw_file(opener())
        self.outputs |= edited_outputs

    def _apply_file_edits(self) -> None:
        removed_names = self._directory.removed_files
        self.obsolete += [name for name in removed_names if os.path.isfile(os.path.join(self._request.path, name))]
        self.files_by_note["updated by the edits"] = sorted(self._directory.edited_files & self._retained_files.keys())
        self.files_by_note["removed by the edits"] = removed_names

    def _retain_existing_documents(self) -> None:
        """Skip copying a model card, license or git setting that the output directory already contains.

        Overwriting applies only to the checkpoint.
        """
        differing_names = []
        for name in list(filter(is_documentation_file, self._files_to_copy)):
            path = os.path.join(self._request.path, name)
            if name in self._directory.edited_files or not os.path.isfile(path):
                continue
            opener = self._files_to_copy.pop(name)
            self.accounted_files.append(name)
            if not has_same_bytes(as_byte_tensor(LocalFile(path)), as_byte_tensor(opener())):
                differing_names.append(name)
        self.files_by_note["not copied from the input, since they already exist in the output"] = differing_names

    def _is_source_at_output_path(self, name: str, source: ByteSource) -> bool:
        return isinstance(source, LocalFile) and get_file_stamp(os.path.join(self._request.path, name)) == source.stamp

    def _validate_no_existing_training_state(self) -> None:
        """Raise if the output directory has training state that the save would not replace."""
        if self._request.in_place:
            return
        copied_names = get_top_level_names(self._files_to_copy)
        for name in self._existing_files:
            if (is_optimizer_file(name) or is_sharded_state_file(name)) and name not in copied_names:
                raise SurgeryError(
                    f"{self._request.path} contains {escape_control_characters(name)}, "
                    "which belongs to the weights that would be replaced.",
                    f"Write to a new directory, or delete it first. {format_keep_optimizer_advice()}",
                )

    def _validate_no_stale_training_state(self) -> None:
        """Raise if the input has training state that the edits invalidate, and that cannot be updated."""
        sharded_state = get_top_level_names(filter(is_sharded_state_file, self._retained_files))
        unknown_optimizers = [] if self._request.weights_only else list(self._tensor_files.optimizers)
        if not sharded_state and not unknown_optimizers:
            return
        if self._request.optimizer != "reset" and not invalidates_master_weights(self._index):
            return
        advice = f"Omit it with {format_option('weights_only')}. {format_keep_optimizer_advice()}"
        if sharded_state:
            raise SurgeryError(
                f"{escape_control_characters(sharded_state[0])} in {self._index.label} contains sharded training "
                "state, "
                "which cannot be updated for this edit. Resuming would restore the old weights from it.",
                advice,
            )
        raise SurgeryError(
            f"{escape_control_characters(unknown_optimizers[0])} in {self._index.label} contains optimizer state that "
            "cannot be updated for this edit, since its weights cannot be identified.",
            advice,
        )

    def _validate_no_existing_adapter(self) -> None:
        """Raise if the output directory has an adapter that the save neither replaces nor removes."""
        if self._request.in_place or list_components(self._index)[0].file_stem == "adapter_model":
            return
        if ADAPTER_CONFIG in self._files_to_copy or ADAPTER_CONFIG in self.obsolete:
            return
        names = find_adapter_files(self._existing_files)
        if names:
            raise SurgeryError(
                f"{self._request.path} contains an adapter, which from_pretrained would apply to the new weights.",
                f"Write to a new directory, or move its {' and '.join(names)} to another directory.",
            )

    def _copy_adapter_tokenizer(self, adapter: DirectoryInfo) -> None:
        """Copy the tokenizer, chat template and processor that `adapter` was trained with, if its directory has them.

        The base model's files that would take precedence over the copied files are removed.
        """
        tokenizer_files = select_preprocessing_files(adapter.files)
        overriding_names = _find_overriding_files({**self._retained_files, **self._existing_files}, tokenizer_files)
        self._omit_files(overriding_names)
        self._files_to_copy |= tokenizer_files
        self.obsolete += [name for name in overriding_names if os.path.isfile(os.path.join(self._request.path, name))]
        self.accounted_files += overriding_names
        self.files_by_note["copied from the adapter's directory"] = tokenizer_files
        self.files_by_note["removed, since they would override the adapter's files"] = overriding_names

    def _exclude_merged_adapter(self, adapter: DirectoryInfo) -> None:
        """Prevent transformers from applying the merged `adapter` again.

        It is not copied from the input. If the output directory already has it, it is moved to a subdirectory.
        """
        if _has_adapter(self._retained_files, adapter) and not self._request.in_place:
            names = find_adapter_files(self._retained_files)
            self._omit_files(names)
            self.files_by_note["omitted, since the adapter is merged"] = names
        if _has_adapter(self._existing_files, adapter):
            candidates = chain(
                [f"{_MERGED_ADAPTER_DIRECTORY}/"], (f"{_MERGED_ADAPTER_DIRECTORY}-{number}/" for number in count(2))
            )
            subdirectory = next(candidate for candidate in candidates if candidate not in self._existing_files)
            names = find_adapter_files(self._existing_files)
            self._files_to_copy |= {subdirectory + name: self._existing_files[name] for name in names}
            self.obsolete += names
            self.files_by_note[f"moved to {subdirectory}, so that the adapter is not applied twice"] = names

    def _omit_files(self, names: Iterable[str]) -> None:
        for name in names:
            self._files_to_copy.pop(name, None)


def select_preprocessing_files(files: Mapping[str, FileOpener]) -> dict[str, FileOpener]:
    """Return the `files` of the tokenizer, the chat template and the processor."""
    patterns = (TOKENIZER_FILE, CHAT_TEMPLATE_FILE, _PROCESSOR_FILE)
    return {name: opener for name, opener in files.items() if any(pattern.fullmatch(name) for pattern in patterns)}


def _find_overriding_files(names: Iterable[str], tokenizer_files: Mapping[str, FileOpener]) -> list[str]:
    """Return the files in `names` that transformers could prefer to the tokenizer or template in `tokenizer_files`."""
    config_opener = tokenizer_files.get("tokenizer_config.json")
    config = json_files.read_json_object(config_opener()) if config_opener else {}
    patterns = []
    if config and any(map(VOCABULARY_FILE.fullmatch, tokenizer_files)):
        patterns.append(TOKENIZER_FILE)
    if config.get("chat_template") or any(map(CHAT_TEMPLATE_FILE.fullmatch, tokenizer_files)):
        patterns.append(CHAT_TEMPLATE_FILE)
    other_names = [name for name in names if name not in tokenizer_files]
    return [name for name in other_names if any(pattern.fullmatch(name) for pattern in patterns)]


def find_merged_adapter_files(index: Index) -> list[str]:
    """Return the files of the adapter in the directory of `index`, if an edit has merged it into the weights."""
    files = index.directory.files if index.directory else {}
    adapters = [change.directory for change in index.changes if isinstance(change, AdapterMerged)]
    return find_adapter_files(files) if any(_has_adapter(files, adapter) for adapter in adapters) else []


def _has_adapter(files: Mapping[str, FileOpener], adapter: DirectoryInfo) -> bool:
    """Whether `adapter` is the adapter that transformers would apply to a directory with `files`."""
    adapter_openers = [opener for name, opener in adapter.files.items() if get_weights_family(name) == "adapter_model"]
    return any(
        has_same_bytes(as_byte_tensor(files[name]()), as_byte_tensor(opener()))
        for name in find_adapter_files(files)[:-1]
        for opener in adapter_openers
    )
