"""Accepts the results of init methods that equal the constructor's values, and builds the errors for the others."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ckptsurgeon.errors import SurgeryError, format_option, is_command_line
from ckptsurgeon.init.assignment import Assignment
from ckptsurgeon.init.constructors.audit import ConstructorAudit, Discrepancy
from ckptsurgeon.init.constructors.inferred_values import InferredValues
from ckptsurgeon.init.init_methods import InitCall
from ckptsurgeon.init.schemes import RESET_PARAMETERS
from ckptsurgeon.libraries import transformers_api
from ckptsurgeon.model.writes.destination import ModelDestination
from ckptsurgeon.names.folding import format_name_list, suggest_selector


@dataclass
class ConstructorCheck:
    """The audit and the inferred factories of one reinit. A `key` is the first name of a tensor's tie."""

    audit: ConstructorAudit
    inferred: InferredValues
    discrepancies: dict[str, Discrepancy] = field(default_factory=dict)  # by key: why a result was last discarded

    def is_call_applicable(self, call: InitCall, key: str) -> bool:
        """Whether `call` applies to `key`: not if a factory supplies the values, or if no constructor made it."""
        return self.inferred.accepts_method(key, call.owner_prefix)

    def accepts_result(self, call: InitCall, names: Sequence[str], key: str) -> bool:
        """Whether the values that `call` has just written into the tensor with `names` are the constructor's."""
        if call.adapter is not None or self.audit.is_in_adapter(key):
            return True  # peft added it after the constructors ran
        discrepancy = self._find_discrepancy(names, key, call.owner_prefix, call.method_name)
        if discrepancy is not None:
            self.discrepancies[key] = discrepancy
        return discrepancy is None

    def accepts_reset_parameters(self, name: str) -> bool:
        """Whether `reset_parameters` of the owning layer produces the constructor's values for the tensor `name`."""
        owner_prefix = name[: name.rfind(".") + 1]
        if not self.inferred.accepts_method(name, owner_prefix):
            return False
        return self._find_discrepancy([name], name, owner_prefix, "reset_parameters") is None

    def _find_discrepancy(
        self, names: Sequence[str], key: str, owner_prefix: str, method_name: str
    ) -> Discrepancy | None:
        root_prefix = self.inferred.root_prefixes.get(key)
        if root_prefix is not None and owner_prefix.startswith(root_prefix):  # proven equal to its factory
            return self.audit.find_discrepancy(names, root_prefix, None)
        return self.audit.find_discrepancy(names, owner_prefix, method_name)


def build_discrepancy_error(
    destination: ModelDestination,
    assignment: Assignment,
    discrepancies: Mapping[str, Discrepancy],
    uncovered_names: Collection[str] = (),
) -> SurgeryError:
    """Build the error for `discrepancies`. The advice also excludes `uncovered_names`, which need a factory too."""
    first = next(iter(discrepancies.values()))
    names = [name for name, discrepancy in discrepancies.items() if discrepancy == first]
    advice = [_format_factory_advice(destination)]
    if first.lacks_outer_model:
        advice.insert(0, "If the module belongs to a larger model, pass that model and select the module in it.")
    if not uncovered_names:
        option = f"--init '*' {RESET_PARAMETERS}" if is_command_line.get() else format_option("init", RESET_PARAMETERS)
        advice.append(f"To run only the modules' init methods, pass {option}.")
    advice.append(_format_exclude_advice(destination, assignment, [*discrepancies, *uncovered_names]))
    return SurgeryError(
        f"Cannot reproduce the constructor's values of {format_name_list(names)}: {first.cause}.", *advice
    )


def build_uncovered_tensors_error(
    destination: ModelDestination, assignment: Assignment, names: Collection[str]
) -> SurgeryError:
    advice = _format_factory_advice(destination)
    if not assignment.method_only_names.isdisjoint(names):
        advice += f" In that case, omit {RESET_PARAMETERS}."
    return SurgeryError(
        f"None of the model's init methods covers {format_name_list(names)}.",
        advice,
        _format_exclude_advice(destination, assignment, names),
    )


def _format_factory_advice(destination: ModelDestination) -> str:
    if is_command_line.get():
        return "Specify a function that builds the model on the CPU, with --model MODULE:FACTORY."
    model = destination.view.modules[""]
    arguments = "model.config" if transformers_api.is_pretrained_model(model) else "..."
    return f"Pass a function that builds the model, as in factory=lambda: {type(model).__name__}({arguments})."


def _format_exclude_advice(destination: ModelDestination, assignment: Assignment, names: Collection[str]) -> str:
    ties = destination.get_ties()
    aliases = dict.fromkeys(alias for name in names for alias in ties.get_group(name))
    if all(name in aliases for name in assignment.schemes):
        return ""
    selector = suggest_selector(aliases, destination.state)
    return f"To reinitialise only the other tensors, pass {format_option('exclude', selector)}."
