"""Message formatting shared by the config violations."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

from ckptsurgeon.contents.config.mismatches import Mismatch
from ckptsurgeon.errors import format_option, format_step
from ckptsurgeon.names.folding import format_name_list, suggest_selector
from ckptsurgeon.propagation.config.model_edit import ModelEdit
from ckptsurgeon.validation.violation import Violation

_MAX_SHAPE_GROUPS = 4


def describe_mismatches(mismatches: Sequence[Mismatch], class_name: str) -> list[str]:
    missing = []
    unexpected = []
    names_by_shapes = defaultdict(list)
    for name, expected, actual in mismatches:
        if expected is None:
            unexpected.append(name)
        elif actual is None:
            missing.append(name)
        else:
            names_by_shapes[actual, expected].append(name)
    problems = []
    if missing:
        problems.append(f"{class_name} would use random values for {format_name_list(missing)}")
    for (actual, expected), names in islice(names_by_shapes.items(), _MAX_SHAPE_GROUPS):
        problems.append(f"{format_name_list(names, 2)} is {actual}, where {class_name} has {expected}")
    if unexpected:
        problems.append(f"{class_name} would ignore {format_name_list(unexpected)}")
    return problems


def build_config_violation(
    edit: ModelEdit, problems: Sequence[str], fix: Mapping[str, int] | None = None, unexpected: Sequence[str] = ()
) -> Violation:
    """Build the violation for `problems`, with advice that depends on `fix` and `unexpected`.

    Args:
        edit: The model whose config does not match.
        problems: Clauses that say what is wrong.
        fix: New values for config keys that resolve all problems, if such are known.
        unexpected: The tensors whose removal resolves all problems, if it does.
    """
    if fix and edit.has_new_config:
        values = " and ".join(f"{key} to {json.dumps(value)}" for key, value in fix.items())
        advice = f"In the new config, set {values}."
    elif fix:
        steps = [format_step("set", f"config.{edit.prefix}{key}", value) for key, value in fix.items()]
        advice = f"Add {' and '.join(steps)}."
    elif unexpected:
        selector = suggest_selector([edit.prefix + name for name in unexpected], edit.checkpoint.entries)
        advice = f"If the model does not need them, add {format_step('drop', selector)}."
    else:
        step = format_step("set", f"config.{edit.prefix}KEY", "VALUE")
        advice = f"Edit those tensors too, or change the config with {step}."
    return Violation(
        f"After this edit, the config does not match {edit.after.label}: {'; '.join(problems)}.",
        f"{advice}\nTo write the directory without this validation, pass {format_option('keep_config')}.",
    )
