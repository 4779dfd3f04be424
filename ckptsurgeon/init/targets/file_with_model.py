"""Reinitialises a file's tensors with the code of the model that they belong to."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from ckptsurgeon.contents.index import Index
from ckptsurgeon.contents.report import Report
from ckptsurgeon.edits.conversions.matching import ConvertedSource, match_converted_names
from ckptsurgeon.errors import SurgeryError, escape_control_characters, format_option
from ckptsurgeon.init.assignment import Assignment
from ckptsurgeon.init.seeds import Seed
from ckptsurgeon.init.targets.base import InitFunction, InitResult, ReinitTarget
from ckptsurgeon.init.targets.live_model import LiveModelTarget
from ckptsurgeon.model.structure.view import ModelView
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.destination import Destination
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.names.matching import NameMatching
from ckptsurgeon.names.quantization.weights import QuantizedWeights
from ckptsurgeon.names.segments import get_common_path
from ckptsurgeon.names.selectors import MatchKind, Names, Selector
from ckptsurgeon.names.ties import Ties
from ckptsurgeon.tensors.lazy import LazyTensor


class _FileNames(Names):
    """The file's names. Selectors that need modules are matched in the model, and translated to these names."""

    def __init__(self, index: Index, model: ModelDestination, sources: Mapping[str, Sequence[str]]) -> None:
        super().__init__(index.entries, index.label)
        self._model = model
        self._sources = sources
        self._file_names = index.names

    def refine_match_kinds(self, matches: Iterable[tuple[str, MatchKind]]) -> Iterable[tuple[str, MatchKind]]:
        return self._file_names.refine_match_kinds(matches)

    def find_module_matches(self, selector: object) -> dict[str, MatchKind]:
        if selector == "is:optimizer":
            return self._file_names.find_matches(selector)
        matches = self._model.names.find_module_matches(selector)
        if not self._sources.keys() & matches.keys():
            raise SurgeryError(f"{selector!r} matches only parts of the model that are missing from {self.label}.")
        return {
            file_name: match_kind for name, match_kind in matches.items() for file_name in self._sources.get(name, ())
        }


class _FileDestination(Destination):
    """The file's names, with the model's information on which are parameters and which are tied."""

    def __init__(self, index: Index, model: ModelDestination, only: Selector | None) -> None:
        self.model = model
        self.converted, matching = _match_file_names_to_model(index, model, only)
        self.notes = matching.notes
        self.origins: dict[str, Sequence[str]] = {}  # model name -> the file's tensors that store it
        self.converted_names: dict[str, str] = {}  # model name -> the output of a conversion of those tensors
        self.file_names: dict[str, str] = {}  # model name -> the file's tensor, if it needs no conversion
        for model_name, source_name in matching.sources.items():
            self.origins[model_name] = self.converted.origins.get(source_name, [source_name])
            if source_name in self.converted.traces:
                self.converted_names[model_name] = source_name
            else:
                self.file_names[model_name] = self.origins[model_name][0]
        self.model_names = {file_name: model_name for model_name, file_name in self.file_names.items()}
        groups = (
            [self.file_names[name] for name in group if name in self.file_names] for group in model.get_ties().groups
        )
        ties = Ties(index.find_ties() | Ties.from_groups(groups))
        self._file = index.as_destination()
        super().__init__(self._file.tensors, _FileNames(index, model, self.origins), lambda _: ties)

    @property
    def quantized(self) -> QuantizedWeights:
        return self._file.quantized

    def is_parameter(self, name: str) -> bool:
        return (
            self.model.is_parameter(self.model_names[name])
            if name in self.model_names
            else self._file.is_parameter(name)
        )


def _match_file_names_to_model(
    index: Index, model: ModelDestination, only: Selector | None
) -> tuple[ConvertedSource, NameMatching]:
    """Match the file's names to the model's.

    If several parts of the file match the model, as raw and EMA weights do, use the part that contains the selection.
    """
    try:
        return match_converted_names(index, model, model.tensors, offers_rename=False)
    except SurgeryError as error:
        module_paths = (name.split(".")[:-1] for name in index.names.select_names(only).selected)
        prefix = ""
        for segment in get_common_path(module_paths).split("."):
            prefix += segment + "."
            if segment:
                entries = {name: entry for name, entry in index.entries.items() if name.startswith(prefix)}
                with suppress(SurgeryError):
                    return match_converted_names(replace(index, entries=entries), model, model.tensors)
        raise SurgeryError(
            str(error).partition("\n")[0],
            f"Select tensors within one of these parts, with {format_option('only', 'PART')}.",
        ) from error


class FileWithModelTarget(ReinitTarget):
    """A file as the target, with its model. Selectors use the file's names; the values are what the model would get."""

    destination: _FileDestination

    def __init__(
        self, index: Index, model: nn.Module, only: Selector | None, *, has_initial_values: bool = False
    ) -> None:
        """Pair `index` with `model`. `has_initial_values` means that `model` still has its constructor's values."""
        self._model = ModelDestination.build_for_reinit(ModelView(model))
        self._live_model = LiveModelTarget(self._model, model if has_initial_values else None)
        self._class_name = type(model).__name__
        self._has_only = only is not None
        super().__init__(_FileDestination(index, self._model, only))
        ties = self._model.get_ties()
        self._model_names = {
            name: ties.get_first_name(model_name) for name, model_name in self.destination.model_names.items()
        }

    def get_seed_name(self, name: str) -> str:
        return self._model_names.get(name, name)

    def get_padding_rows(self, name: str) -> Sequence[int]:
        return self._live_model.get_padding_rows(self._model_names[name]) if name in self._model_names else ()

    def compute_model_values(self, assignment: Assignment, seed: Seed, function: InitFunction | None) -> InitResult:
        file = self.destination
        code_names = {name for name, scheme in assignment.schemes.items() if scheme is None}
        # The model's tensors that are converted from a selected tensor, and those selected tensors of the file
        converted_names = [name for name in file.converted_names if not code_names.isdisjoint(file.origins[name])]
        origin_names = code_names.intersection(origin for name in converted_names for origin in file.origins[name])
        unmatched_names = self._find_unmatched_names(assignment, origin_names)
        self._expose_file_values(assignment)
        model_assignment = self._translate_assignment(assignment, converted_names)
        values, report = self._live_model.compute_model_values(model_assignment, seed, function)
        skipped = dict.fromkeys(unmatched_names, "not in the model")
        skipped |= {file.file_names[name]: reason for name, reason in report.skipped.items() if name in file.file_names}
        file_values = self._translate_values(values, converted_names, origin_names)
        return InitResult(file_values, Report(skipped=skipped, notes=file.notes + report.notes))

    def _translate_assignment(self, assignment: Assignment, converted_names: Sequence[str]) -> Assignment:
        """Translate `assignment` from file names to model names, and set the scheme of `converted_names` to None."""
        schemes = self._translate_keys(assignment.schemes) | dict.fromkeys(converted_names)
        method_only_names = self._translate_names(assignment.method_only_names)
        for name in converted_names:
            if not assignment.method_only_names.isdisjoint(self.destination.origins[name]):
                method_only_names.add(name)
        explicit_names = self._translate_names(assignment.explicit_names)
        return Assignment(schemes, explicit_names, self._translate_keys(assignment.skipped), method_only_names)

    def _translate_names(self, file_names: Iterable[str]) -> set[str]:
        return {self._model_names[name] for name in file_names if name in self._model_names}

    def _translate_keys[Value](self, by_file_name: Mapping[str, Value]) -> dict[str, Value]:
        return {self._model_names[name]: value for name, value in by_file_name.items() if name in self._model_names}

    def _translate_values(
        self, values: Mapping[str, LazyTensor], converted_names: Sequence[str], origin_names: Collection[str]
    ) -> dict[str, LazyTensor]:
        """Return the model's `values` under the file's names, with `converted_names` converted back."""
        file = self.destination
        converted_values = {file.converted_names[name]: values[name] for name in converted_names if name in values}
        stored_values = file.converted.to_source_layout(converted_values)
        ties = file.get_ties()
        file_values = {
            ties.get_first_name(name): values[model_name]
            for name, model_name in self._model_names.items()
            if model_name in values
        }
        return file_values | {name: data for name, data in stored_values.items() if name in origin_names}

    def _find_unmatched_names(self, assignment: Assignment, origin_names: Collection[str]) -> list[str]:
        """Return the selected tensors that need the model's code, but that the model lacks.

        Raises if these include a parameter, and either `only` was passed or the model lacks all selected tensors.
        """
        file = self.destination
        schemes = assignment.schemes
        file_only_names = [name for name in schemes if name not in self._model_names and name not in origin_names]
        unmatched_names = [name for name in file_only_names if schemes[name] is None]
        parameter_names = list(filter(file.is_parameter, unmatched_names))
        if parameter_names and (self._has_only or len(file_only_names) == len(schemes)):
            advice = f"Pass the model that {file.names.label} was saved from"
            if len(parameter_names) < len(schemes):
                advice += f", or use {format_option('exclude', suggest_selector(parameter_names, file.names.all))}"
            raise SurgeryError(
                f"{self._class_name} has no counterpart of {format_name_list(parameter_names)}.", f"{advice}."
            )
        return unmatched_names

    def _expose_file_values(self, assignment: Assignment) -> None:
        """Substitute the file's values for the tensors that init code reads. The real model is not changed."""
        file = self.destination
        for name, model_name in file.model_names.items():
            file_shape = file.tensors[name].shape
            model_shape = self._model.tensors[model_name].shape
            if file_shape == model_shape:
                self._model.tensors[model_name] = file.tensors[name]
            elif name in assignment.schemes:
                raise SurgeryError(
                    f"{escape_control_characters(name)} is {file_shape} in {file.names.label} but {model_shape} in "
                    "the model.",
                    "Build the model with the file's sizes.",
                )
