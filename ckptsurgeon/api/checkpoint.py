"""`open` and `Checkpoint`: reading, snapshots and saving. Its edit methods are in `edit_methods`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, overload

lazy import torch

from ckptsurgeon.api import saving, sources
from ckptsurgeon.api.edit_methods import EditMethods
from ckptsurgeon.api.sources import Source, as_index, as_watched_index, is_model
from ckptsurgeon.contents.changes import DeclaredIndependent
from ckptsurgeon.contents.entries import TensorEntry
from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.contents.saved_optimizers import find_optimizers
from ckptsurgeon.errors import NameNotFoundError, SurgeryError
from ckptsurgeon.formats.format import OutputFormat, SaveRequest
from ckptsurgeon.names.selectors import Selector
from ckptsurgeon.propagation.stage import OptimizerMode, propagate_edits
from ckptsurgeon.storage.file_reader import LocalFile
from ckptsurgeon.storage.json_files import read_json_object
from ckptsurgeon.storage.paths import as_path, validate_local_path
from ckptsurgeon.text import as_html
lazy from ckptsurgeon.activations.recipe import Recipe
lazy from ckptsurgeon.api.activation_matching import infer_recipe
lazy from ckptsurgeon.edits.assignment.set_config import with_config
lazy from ckptsurgeon.model.forward_passes import ExampleInputs
lazy from ckptsurgeon.names.suggestions.likely_renames import Renames, infer_renames
lazy from ckptsurgeon.propagation.model_layout import convert_to_model_layout
lazy from ckptsurgeon.snapshots import file_snapshots
lazy from ckptsurgeon.validation.loadability import validate_edits
lazy from ckptsurgeon.views.check import Findings, check_index
lazy from ckptsurgeon.views.inspect import Summary, summarize_index
lazy from ckptsurgeon.views.store_listing import StoreListing, list_and_delete_snapshots

_REBUILDABLE_TENSOR_KINDS = ("quantized", "sparse", "meta")  # these can be rebuilt without the user's classes


def open(source: Source) -> Checkpoint:
    """Open a checkpoint, without reading its tensors or running any pickled code.

    The tensors of a dict or a model are not copied. Reading them after they have changed is an error.

    Args:
        source: The path of a file or a directory, an address such as `hf://org/repo` or `s3://bucket/key`, a nested
            dict, a model or a `Checkpoint`. A file's format is recognised by its content.

    Returns:
        A `Checkpoint` to read from, edit and save.

    Raises:
        SurgeryError: The source does not exist, is corrupt, is not a checkpoint, or exceeds a size limit.

    Example:
        >>> torch.save({"state_dict": nn.Linear(4, 2).state_dict(), "epoch": 3}, "last.ckpt")
        >>> checkpoint = cs.open("last.ckpt")
        >>> list(checkpoint)
        ['state_dict.weight', 'state_dict.bias']
        >>> checkpoint.extract("state_dict").cast("bf16").save("model.safetensors").written
        ['weight', 'bias']
    """
    return Checkpoint(as_watched_index(source), source if is_model(source) else None)


def _read_config(path: str) -> dict[str, Any]:
    return read_json_object(LocalFile(os.path.join(path, "config.json") if os.path.isdir(path) else path))


def _contains_optimizer(index: Index, name: str) -> bool:
    """Whether `name` is a container that is, or includes, a saved optimizer."""
    if name in index.entries:
        return False
    return any(optimizer.prefix.startswith(f"{name}.") for optimizer in find_optimizers(index.entries))


class Checkpoint(EditMethods, Mapping[str, "torch.Tensor"]):
    """A checkpoint as a read-only mapping of names to tensors, with a method for each edit.

    `open` returns a `Checkpoint`. Indexing reads one tensor, as a copy on the CPU. An edit returns a new
    checkpoint and computes nothing yet: `save` runs a whole chain of edits in one pass.

    A selector, such as `"encoder.layer.1"`, `"*.bias"` or `"h.{8..11}"`, matches the start of a name by whole segments
    and selects everything below. `"re:REGEX"` searches anywhere in the name. A list selects the union of its items.

    Example:
        >>> checkpoint = cs.open({"conv.weight": torch.ones(2), "fc.weight": torch.zeros(2)})
        >>> edited = checkpoint.drop("fc").rename("", "backbone")
        >>> dict(edited)
        {'backbone.conv.weight': tensor([1., 1.])}
    """

    __eq__ = object.__eq__  # `Mapping` would compare by reading every tensor
    __hash__ = object.__hash__

    @cached_property
    def _tensor_names(self) -> dict[str, None]:
        return {
            name: None
            for name, entry in self._index.entries.items()
            if isinstance(entry, TensorEntry) or entry.tensor_kind in _REBUILDABLE_TENSOR_KINDS
        }

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._tensor_names:
            hint = f"It is not a plain tensor. Use .value({name!r})." if name in self._index.entries else ""
            raise NameNotFoundError(
                f"{self._index.label} has no tensor {name!r}.",
                hint or str(self._index.names.build_no_match_error(str(name))).partition("\n")[2],
            )
        tensor: torch.Tensor = self.value(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensor_names)

    def __len__(self) -> int:
        return len(self._tensor_names)

    def __contains__(self, name: object) -> bool:
        return name in self._tensor_names

    def __repr__(self) -> str:
        return str(self.inspect())

    def _repr_html_(self) -> str:
        return as_html(repr(self))

    # Reading

    def value(self, name: str) -> Any:
        """Read any value, such as a number or a whole nested container.

        Args:
            name: The name of a value, a tensor or a container. A whole optimizer is returned as `save` would write it.

        Returns:
            A copy that consists of tensors, numbers, strings, NumPy values and standard containers.

        Raises:
            SurgeryError: There is no such name, or rebuilding the value would run pickled code.

        Example:
            >>> checkpoint = cs.open({"epoch": 3, "args": {"lr": 0.1, "layers": [2, 2]}})
            >>> checkpoint.value("epoch"), checkpoint.value("args")
            (3, {'lr': 0.1, 'layers': [2, 2]})
        """
        index = self._index
        if index.changes and _contains_optimizer(index, name):
            index = self._propagate_edits(as_directory=False)
        return sources.read_value(index, name)

    def inspect(self, *, only: Selector | None = None, exclude: Selector | None = None, stats: bool = False) -> Summary:
        """Summarise the names, shapes, dtypes, ties and other values.

        Args:
            only: A selector for the names to show. By default, all.
            exclude: A selector for names to exclude.
            stats: Also read the tensors, for their mean, standard deviation, range, zeros, NaN, inf and histogram.

        Returns:
            A summary that prints as a tree, with `to_dict()` for plain data.

        Raises:
            SurgeryError: A selector matches nothing, or `stats` reads a corrupt tensor.

        Example:
            >>> cs.open(nn.Linear(4, 2)).inspect().to_dict()["parameters"]
            10
        """
        return summarize_index(self._index, only, exclude, stats)

    def check(self) -> Findings:
        """Read the whole checkpoint, and find corrupt data and values that would break a model.

        It finds wrong checksums, NaN and inf, empty placeholders, safetensors files that the safetensors library
        rejects, and a config or a tokenizer that does not match the tensors. It also reads a directory's optimizer,
        other training files and JSON files. After edits, it checks what `save` would write.

        Returns:
            The findings, with `ok`, `problems` and `to_dict()`.

        Raises:
            SurgeryError: A file cannot be read, or has changed since it was opened.

        Example:
            >>> cs.open({"weight": torch.tensor([1.0, torch.nan])}).check().problems
            ['1 NaN in weight']
        """
        index = self._index
        with suppress(SurgeryError):  # if the edits cannot be propagated, the findings report the mismatch
            index = self._propagate_edits(as_directory=index.directory is not None)
        return check_index(index)

    @overload
    def match(self, target: Source) -> Renames: ...

    @overload
    def match(
        self,
        target: Source,
        *,
        example_inputs: ExampleInputs,
        only: Selector | None = None,
        exclude: Selector | None = None,
    ) -> Recipe: ...

    def match(
        self,
        target: Source,
        *,
        example_inputs: ExampleInputs | None = None,
        only: Selector | None = None,
        exclude: Selector | None = None,
    ) -> Renames | Recipe:
        """Infer the edits that give this checkpoint the names and the layout of `target`.

        By default, tensors are paired by their shapes, by how their layers repeat, and by the tokens in their names.
        Ambiguous pairs are listed in `doubts`, and are not guessed. With `example_inputs`, two models are matched by
        their activations, as in `load`, which also finds transposed, fused and reordered weights.

        Args:
            target: The checkpoint with the target names: a path, a remote address, a dict, a model or a `Checkpoint`.
            example_inputs: Arguments that both models accept, as a tuple or as a dict of keywords. This checkpoint
                must have been opened from a model, and `target` must be one.
            only: With `example_inputs`, a selector for the target's tensors to produce. By default, all.
            exclude: With `example_inputs`, a selector for the target's names to exclude.

        Returns:
            A result that prints as a recipe for `ckptsurgeon apply`. By default, it has `rules`, `pairs` and `doubts`,
            and `dict(renames.rules)` can be passed as the `rename` argument of `load`. With `example_inputs`, it has
            `steps`, `notes` and `apply(checkpoint)`.

        Raises:
            SurgeryError: The target cannot be opened, or the two models compute different functions.

        Example:
            >>> cs.open({"fc.weight": torch.ones(3, 4)}).match({"head.weight": torch.ones(3, 4)}).rules
            [('fc', 'head')]
        """
        if example_inputs is not None:
            return infer_recipe(self, target, example_inputs, only, exclude)
        if only is not None or exclude is not None:
            raise SurgeryError("match accepts only and exclude only with example_inputs.", "Omit them, or pass inputs.")
        target_index = as_index(target)
        is_ordered = self._index.has_saved_order and target_index.has_saved_order
        return infer_renames(self._index.shapes, target_index.shapes, has_definition_order=is_ordered)

    # Files

    def snapshot(
        self,
        name: str,
        *,
        store: str | os.PathLike[str] | None = None,
        only: Selector | None = None,
        exclude: Selector | None = None,
        metadata: Mapping[str, Any] | None = None,
        compress: bool = False,
        dry_run: bool = False,
    ) -> Report:
        """Record this checkpoint in a snapshot store, for a later `restore`.

        Tensors that the store already contains use no additional space.

        Args:
            name: The snapshot's name. An earlier snapshot of that name is replaced, except `"init"`.
            store: The store's directory. By default, the checkpoint's path with `.snapshots` appended.
            only: A selector for the names to record. By default, all.
            exclude: A selector for names to exclude.
            metadata: JSON data to record with the snapshot, such as `{"step": 100, "loss": 0.5}`.
            compress: Compress the tensors losslessly, as differences from an earlier snapshot where that is smaller.
            dry_run: Run every check and return the report, but change nothing.

        Returns:
            A `Report` of the recorded tensors.

        Raises:
            SurgeryError: The name cannot be used, the checkpoint has no local path and `store` is not given, or the
                store cannot be written.

        Example:
            >>> torch.save({"w": torch.ones(2)}, "model.pth")
            >>> cs.open("model.pth").snapshot("before").written
            ['w']
        """
        index = self._index
        if index.changes:
            index = self._propagate_edits(as_directory=index.directory is not None)
            validate_edits(index)
        return file_snapshots.create_file_snapshot(
            index,
            name,
            self._open_store(store),
            only=only,
            exclude=exclude,
            metadata=metadata,
            compress=compress,
            dry_run=dry_run,
        )

    def snapshots(
        self,
        *,
        store: str | os.PathLike[str] | None = None,
        delete: str | None = None,
        keep: int = 0,
        by: str | None = None,
        dry_run: bool = False,
    ) -> StoreListing:
        """List the snapshots in a store, and optionally delete some.

        Args:
            store: The store's directory. By default, the checkpoint's path with `.snapshots` appended.
            delete: The name to delete, or a pattern with `*`, `?` or `[...]`. A pattern never matches `"init"`.
            keep: The number of matches of `delete` to retain: the newest, or the best according to `by`.
            by: A metadata key. `"loss"` retains the lowest values, and `"-accuracy"` the highest. A snapshot without
                that key is not deleted.
            dry_run: Only report what would be deleted.

        Returns:
            A listing that prints as a table, with `names`, `deleted` and `to_dict()`.

        Raises:
            SurgeryError: `delete` is a plain name that does not exist, no match has a number under the key `by`, or
                the store cannot be read or changed.

        Example:
            >>> torch.save({"w": torch.ones(2)}, "model.pth")
            >>> checkpoint = cs.open("model.pth")
            >>> for name in ("try-1", "try-2"):
            ...     _ = checkpoint.snapshot(name)
            >>> checkpoint.snapshots(delete="try-*", keep=1).names
            ['try-2']
        """
        return list_and_delete_snapshots(self._open_store(store), delete, keep, by, dry_run)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: OutputFormat | None = None,
        shard_size: int | str | None = None,
        overwrite: bool = False,
        config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        keep_config: bool = False,
        optimizer: OptimizerMode = "follow",
        weights_only: bool = False,
        independent: Selector | None = None,
        dry_run: bool = False,
        progress: Callable[[int, int], None] | None = None,
    ) -> Report:
        """Write the checkpoint with its edits, in one pass.

        The edits are propagated to a saved optimizer and to a directory's config. The write is atomic.

        Args:
            path: The output path. Its suffix selects the format: `.safetensors`; a torch file for `.pt`, `.pth`,
                `.ckpt`, `.bin`, `.tar` or `.pkl`; a Hugging Face directory for a trailing `/` or a name without such
                a suffix. `.nemo` or `.zip` repacks an archive. Saving over the input preserves its format.
                A single file may have an address such as `s3://...`.
            format: `"dcp"` for a `torch.distributed.checkpoint` directory. By default, `path` selects the format.
            shard_size: The maximum shard size, in bytes or as a string such as `"5GB"`. By default, the input's.
            overwrite: Replace an output that exists.
            config: A new `config.json` for a directory, as a dict, or as the path of a file or of its directory.
            keep_config: Write the directory without checking that its config matches the tensors, and use the first
                input's config if the inputs of a merge or a copy disagree.
            optimizer: For an optimizer in the checkpoint or in its directory: `"follow"` applies the weights' edits to
                its state and its groups; `"reset"` clears its state; `"keep"` writes it unchanged.
            weights_only: Omit the optimizers, and a directory's other training files.
            independent: A selector for tensors that do not depend on the edited weights, although they look like a
                copy of them or like their state. No edit is propagated to them.
            dry_run: Run every check and return the report, but change nothing.
            progress: Called from any thread, with the bytes written since its last call and the total bytes.

        Returns:
            A `Report` of the whole chain of edits.

        Raises:
            SurgeryError: The output exists, or another job has written it since it was opened or checked; the format
                cannot store the content; the config no longer matches; the edits cannot be propagated to an optimizer;
                a value overflows its new dtype; or reading or writing fails.

        Example:
            >>> checkpoint = cs.open({"body.weight": torch.ones(2), "head.weight": torch.ones(2)})
            >>> report = checkpoint.drop("head").save("body.safetensors")
            >>> report.written, report.removed
            (['body.weight'], ['head.weight'])
        """
        index = self._index
        if independent is not None:
            index = index.with_changes(
                DeclaredIndependent(index.get_original_names(index.names.find_matches(independent)))
            )
        if config is not None and not isinstance(config, Mapping):
            config = _read_config(validate_local_path(as_path(config), "a config"))
        if config is not None:
            index = with_config(index, config)
        if format == "dcp" and not keep_config:
            index = convert_to_model_layout(index)
        shard_bytes = saving.parse_shard_size(shard_size)
        request = SaveRequest(as_path(path), shard_bytes, keep_config, optimizer, weights_only, format)
        return saving.save_index(index, request, overwrite=overwrite, dry_run=dry_run, progress=progress)

    def _propagate_edits(self, *, as_directory: bool) -> Index:
        """Return the index as `save` would write it with its default arguments."""
        return propagate_edits(self._index, as_directory, optimizer="follow", weights_only=False, keep_config=False)
