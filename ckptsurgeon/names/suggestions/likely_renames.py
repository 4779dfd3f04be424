"""Infers the rename rules between two naming schemes of one architecture."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptsurgeon.errors import SurgeryError, escape_control_characters
from ckptsurgeon.names.folding import fold_names, format_name_list
from ckptsurgeon.names.rename_rules import plan_renames
from ckptsurgeon.names.segments import get_natural_sort_key, is_number, iter_prefixes
from ckptsurgeon.names.selectors import Names
from ckptsurgeon.names.suggestions.name_similarity import pair_similar_names
from ckptsurgeon.names.suggestions.pair_validation import PairValidator
from ckptsurgeon.tensors.lazy import Shape
from ckptsurgeon.text import as_html, format_count

RenameRule = tuple[str, str]
Signatures = Mapping[str, Hashable]  # the name of a module or a tensor -> its signature, which is its shape or shapes
SubtreeContent = frozenset[tuple[str, Shape]]  # the relative name and the shape of each tensor

_NUMBER = re.compile(r"[0-9]+")
_PLACEHOLDERS = "ijklmn"
_MAX_LISTED_SELECTORS = 8
_MAX_FAMILY_NUMBERS = 4
_MAX_SIMULATED_RULES = 200


@dataclass(repr=False)
class Renames:
    """The renames that `match` inferred. They print as a recipe for `ckptsurgeon apply -f`, `doubts` as comments.

    Attributes:
        pairs: For each paired source name, its name in the target.
        rules: General rules for those pairs. The first that matches a name applies, as in `load(rename=dict(rules))`.
        doubts: Descriptions of the names that could not be paired, and of the `unconfirmed` pairs.
        steps: The same renames, to be applied one after another.
        unconfirmed: The `pairs` that could equally be exchanged with others. Check these before you apply the rules.
    """

    pairs: dict[str, str]
    rules: list[RenameRule]
    doubts: list[str]
    steps: list[RenameRule]
    unconfirmed: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the renames as plain data.

        Returns:
            A dict with a key for each attribute.

        Raises:
            Nothing.

        Example:
            >>> cs.open({"fc.bias": torch.ones(3)}).match({"head.bias": torch.ones(3)}).to_dict()["pairs"]
            {'fc.bias': 'head.bias'}
        """
        return dict(vars(self))

    def __str__(self) -> str:
        lines = [f"# {format_count(len(self.pairs), 'tensor')} paired"]
        if not self.rules:
            lines[0] += "; no renames needed"
        for old, new in self.steps:
            end_of_options = ["--"] if old.startswith("-") or new.startswith("-") else []
            lines.append(shlex.join(["rename", *end_of_options, old, new]))
        lines += [f"# {escape_control_characters(doubt)}" for doubt in self.doubts]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return as_html(str(self))


def infer_renames(
    source: Mapping[str, Shape],
    target: Mapping[str, Shape],
    resolved: Mapping[str, str] | None = None,
    *,
    has_definition_order: bool = False,
) -> Renames:
    """Pair source names with target names, and derive rename rules from those pairs.

    Identical subtrees are paired first, then whole modules, then the remaining tensors. Shapes and repetition decide
    first, and the words in the names decide between otherwise equal candidates.

    Args:
        source: The shape of each source tensor.
        target: The shape of each target tensor.
        resolved: Further pairs that already match. They need no rule, but no rule may change them.
        has_definition_order: Whether `source` and `target` are both ordered as their models define the tensors.
    """
    subtree_pairs = _pair_identical_subtrees(source, target)
    pairs = dict(subtree_pairs)
    pairs.update(_pair_modules(*_remove_paired_names(source, target, pairs)))
    pairs.update(_pair_families(*_remove_paired_names(source, target, pairs)))
    # No rename can give a tensor the empty name.
    pairs = {name: pairs[name] for name in sorted(pairs, key=get_natural_sort_key) if pairs[name] or not name}
    rules = _derive_rules(pairs, resolved or {}, source, target)
    doubts = _describe_unpaired_names(*_remove_paired_names(source, target, pairs))
    inferred_pairs = {old: new for old, new in pairs.items() if old not in subtree_pairs}
    unconfirmed_names = PairValidator(inferred_pairs, source, target, has_definition_order).find_unconfirmed_names()
    unconfirmed = {old: new for old, new in pairs.items() if old in unconfirmed_names and old != new}
    if unconfirmed:
        doubts.insert(0, describe_unconfirmed_pairs(unconfirmed))
    return Renames(pairs, rules, doubts, _convert_rules_to_steps(rules, source), unconfirmed)


def describe_unconfirmed_pairs(pairs: Mapping[str, str]) -> str:
    names = f"{format_name_list(pairs)} with {format_name_list(pairs.values())}"
    return f"neither order nor words confirm the pairing of {names}"


def _pair_identical_subtrees(source: Mapping[str, Shape], target: Mapping[str, Shape]) -> dict[str, str]:
    """Pair the tensors of subtrees that have the same relative names and shapes, if they are unique on both sides."""
    source_subtrees = _find_unique_subtrees(source)
    target_subtrees = _find_unique_subtrees(target)
    pairs: dict[str, str] = {}
    paired_targets: set[str] = set()
    common_contents = [content for content in source_subtrees if content in target_subtrees]
    for content in sorted(common_contents, key=len, reverse=True):
        subtree_pairs = {source_subtrees[content] + name: target_subtrees[content] + name for name, _ in content}
        if pairs.keys().isdisjoint(subtree_pairs) and paired_targets.isdisjoint(subtree_pairs.values()):
            pairs |= subtree_pairs
            paired_targets.update(subtree_pairs.values())
    return pairs


def _find_unique_subtrees(shapes: Mapping[str, Shape]) -> dict[SubtreeContent, str]:
    """Map the content of each subtree of several modules to its prefix, if that content occurs only once."""
    contents: dict[str, list[tuple[str, Shape]]] = defaultdict(list)
    for name, shape in shapes.items():
        for prefix in iter_prefixes(name):
            contents[prefix].append((name[len(prefix) :], shape))
    prefixes_by_content = defaultdict(list)
    for prefix, content in contents.items():
        module_names = {name.rpartition(".")[0] for name, _ in content}
        if len(module_names) > 1:
            prefixes_by_content[frozenset(content)].append(prefix)
    return {content: owners[0] for content, owners in prefixes_by_content.items() if len(owners) == 1}


def _remove_paired_names[Value](
    source: Mapping[str, Value], target: Mapping[str, Value], pairs: Mapping[str, str]
) -> tuple[dict[str, Value], dict[str, Value]]:
    paired_targets = set(pairs.values())
    unpaired_source = {name: value for name, value in source.items() if name not in pairs}
    unpaired_target = {name: value for name, value in target.items() if name not in paired_targets}
    return unpaired_source, unpaired_target


def _pair_modules(source: Mapping[str, Shape], target: Mapping[str, Shape]) -> dict[str, str]:
    """Pair modules that have the same shapes, and return the pairs of their tensors."""
    source_modules = _group_shapes_by_module(source)
    target_modules = _group_shapes_by_module(target)
    module_pairs = _pair_families(_get_module_signatures(source_modules), _get_module_signatures(target_modules))
    pairs = {}
    for source_prefix, target_prefix in module_pairs.items():
        leaf_pairs = _pair_names_by_signature(source_modules[source_prefix], target_modules[target_prefix])
        for source_leaf, target_leaf in leaf_pairs.items():
            pairs[source_prefix + source_leaf] = target_prefix + target_leaf
    return pairs


def _group_shapes_by_module(shapes: Mapping[str, Shape]) -> dict[str, dict[str, Shape]]:
    """Group `shapes` by module prefix, and within a module by last segment."""
    modules: dict[str, dict[str, Shape]] = defaultdict(dict)
    for name, shape in shapes.items():
        module, dot, leaf = name.rpartition(".")
        modules[module + dot][leaf] = shape
    return modules


def _get_module_signatures(modules: Mapping[str, Mapping[str, Shape]]) -> Signatures:
    """Map each module to the sorted shapes of its tensors, without the scalars."""
    return {prefix: tuple(sorted(filter(None, shapes.values()))) for prefix, shapes in modules.items()}


def _pair_families(source: Signatures, target: Signatures) -> dict[str, str]:
    """Pair modules or tensors by family. The names of a family, such as `layers.#.query`, differ only in numbers.

    The first round replaces up to `_MAX_FAMILY_NUMBERS` numbers of a name by `#`. Each later round replaces one fewer,
    in the names that are still unpaired.
    """
    pairs: dict[str, str] = {}
    for number_count in range(_MAX_FAMILY_NUMBERS, -1, -1):
        unpaired_source, unpaired_target = _remove_paired_names(source, target, pairs)
        source_families = _group_names_by_family(unpaired_source, number_count)
        target_families = _group_names_by_family(unpaired_target, number_count)
        family_pairs = _pair_names_by_signature(
            _get_family_signatures(source_families, source), _get_family_signatures(target_families, target)
        )
        for source_family, target_family in family_pairs.items():
            pairs.update(zip(source_families[source_family], target_families[target_family], strict=True))
    return pairs


def _group_names_by_family(signatures: Signatures, number_count: int) -> dict[str, list[str]]:
    """Group the names that are equal once their first `number_count` numbers are replaced by `#`."""
    families = defaultdict(list)
    for name in sorted(signatures, key=get_natural_sort_key):
        family = _NUMBER.sub("#", name, count=number_count) if number_count else name
        families[family].append(name)
    return families


def _get_family_signatures(families: Mapping[str, Sequence[str]], signatures: Signatures) -> Signatures:
    return {family: tuple(signatures[name] for name in names) for family, names in families.items()}


def _pair_names_by_signature(source: Signatures, target: Signatures) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for source_names, target_names in _group_names_by_signature(source, target):
        pairs.update(pair_similar_names(source_names, target_names))
    return pairs


def _group_names_by_signature(source: Signatures, target: Signatures) -> list[tuple[list[str], list[str]]]:
    """Return the source names and the target names of each signature."""
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, signatures in enumerate((source, target)):
        for name, signature in signatures.items():
            groups[signature][side].append(name)
    return list(groups.values())


def _describe_unpaired_names(source: Signatures, target: Signatures) -> list[str]:
    descriptions = []
    source_only: list[str] = []
    target_only: list[str] = []
    for source_names, target_names in _group_names_by_signature(source, target):
        if source_names and target_names:
            descriptions.append(
                f"ambiguous pairing between {format_name_list(source_names, _MAX_LISTED_SELECTORS)} and "
                f"{format_name_list(target_names, _MAX_LISTED_SELECTORS)}"
            )
        else:
            source_only += source_names
            target_only += target_names
    descriptions += [f"only in the source: {selector}" for selector in fold_names(source_only)]
    descriptions += [f"only in the target: {selector}" for selector in fold_names(target_only)]
    return descriptions


def _build_rename_rule(old: str, new: str, specificity: int) -> RenameRule:
    """Return a rule that renames `old` to `new`. The higher `specificity` is, the fewer other names it matches.

    At 0, the rule omits the suffix that both names share, and has placeholders for numbers. Each increment adds one
    segment of that suffix. The next level is the full names with their numbers, and the last is a regular expression
    for `old` alone.
    """
    old_segments = old.split(".")
    new_segments = new.split(".")
    common_count = _count_common_suffix_segments(old_segments, new_segments)
    if specificity > common_count + 1 or not re.fullmatch(r"(\w[\w-]*\.)+", f"{old}.{new}."):
        return f"re:^{_escape_pattern(old)}\\Z", _escape_replacement(new)
    omitted_count = max(0, common_count - specificity)
    old_segments = old_segments[: len(old_segments) - omitted_count]
    new_segments = new_segments[: len(new_segments) - omitted_count]
    if specificity <= common_count:
        _insert_placeholders(old_segments, new_segments, allow_offsets=specificity == 0)
    return ".".join(old_segments), ".".join(new_segments)


def _count_common_suffix_segments(first: Sequence[str], second: Sequence[str]) -> int:
    common_count = 0
    for first_segment, second_segment in zip(reversed(first), reversed(second), strict=False):
        if first_segment != second_segment:
            break
        common_count += 1
    return common_count


def _insert_placeholders(old_segments: list[str], new_segments: list[str], *, allow_offsets: bool) -> None:
    """Replace corresponding numbers in both lists by `{i}`, or by `{i}` and `{i+1}` if they differ."""
    old_indices = [index for index, segment in enumerate(old_segments) if is_number(segment)]
    new_indices = [index for index, segment in enumerate(new_segments) if is_number(segment)]
    for placeholder, old_index, new_index in zip(_PLACEHOLDERS, old_indices, new_indices, strict=False):
        offset = int(new_segments[new_index]) - int(old_segments[old_index])
        if offset and not allow_offsets:
            break
        expression = f"{placeholder}{offset:+}" if offset else placeholder
        old_segments[old_index] = "{" + placeholder + "}"
        new_segments[new_index] = "{" + expression + "}"


def _escape_pattern(name: str) -> str:
    return "".join(re.escape(char) if char.isprintable() else f"\\U{ord(char):08x}" for char in name)


def _escape_replacement(name: str) -> str:
    """Escape `name` for use as the replacement in `re.sub`."""
    if any(not char.isprintable() and ord(char) > 255 for char in name):
        raise SurgeryError(
            f"The name {escape_control_characters(name)} contains characters that cannot be written in a recipe."
        )
    return "".join(char if char.isprintable() and char != "\\" else f"\\{ord(char):03o}" for char in name)


def _derive_rules(
    pairs: Mapping[str, str], resolved: Mapping[str, str], source: Signatures, target: Signatures
) -> list[RenameRule]:
    """Return rules that produce `pairs`. Each starts as general as possible, and is narrowed until it is correct."""
    specificities = Counter[str]()
    names = Names({**source, **resolved}, "the source")
    expected_names = {**resolved, **pairs}
    existing_names = source.keys() | target.keys()
    while True:
        names_by_rule = defaultdict(list)
        for old, new in pairs.items():
            if old != new:
                names_by_rule[_build_rename_rule(old, new, specificities[old])].append(old)
        rules = sorted(names_by_rule, key=_get_rule_sort_key)
        incorrect_rules = _find_incorrect_rules(rules, names, expected_names, existing_names)
        if not incorrect_rules:
            return rules
        for rule in incorrect_rules:
            specificities.update(names_by_rule[rule])


def _get_rule_sort_key(rule: RenameRule) -> tuple[bool, int]:
    """Order regular expressions first, then longer patterns before shorter ones."""
    pattern = rule[0]
    segment_count = len(pattern.split(".")) if pattern else 0
    return not pattern.startswith("re:"), -segment_count


def _find_incorrect_rules(
    rules: Sequence[RenameRule], names: Names, expected_names: Mapping[str, str], existing_names: Collection[str]
) -> list[RenameRule]:
    """Return the `rules` that fail, or that rename one of `names` incorrectly."""

    def is_correct(old: str, new: str) -> bool:
        if old in expected_names:
            return new == expected_names[old]
        # An unpaired name may be renamed with its module, but not to an existing name: that would pair them.
        return new not in existing_names

    renamed_names: set[str] = set()
    incorrect_rules = []
    for rule in rules:
        try:
            moves = {old: new for old, new in plan_renames(names, [rule]).items() if old not in renamed_names}
        except SurgeryError:
            incorrect_rules.append(rule)
            continue
        if all(is_correct(old, new) for old, new in moves.items()):
            renamed_names.update(moves)
        else:
            incorrect_rules.append(rule)
    return incorrect_rules


def _convert_rules_to_steps(rules: Sequence[RenameRule], source: Collection[str]) -> list[RenameRule]:
    """Return steps that, applied in sequence, have the same effect as `rules` applied together.

    If one rule would match or collide with the result of another, every rule renames to a temporary prefix, and a last
    step removes that prefix.
    """
    moves = plan_renames(Names(source, "the source"), rules)
    expected_originals = {moves.get(name, name): name for name in source}
    if _simulate_steps(rules if len(rules) <= _MAX_SIMULATED_RULES else (), source) == expected_originals:
        return list(rules)
    temporary_prefix = "renamed_"
    while any(name.startswith(temporary_prefix) for name in [*source, *moves.values()]):
        temporary_prefix += "_"
    steps = []
    for old, new in rules:
        temporary_name = f"{temporary_prefix}.{new}".rstrip(".")
        if old:
            steps.append((old, temporary_name))
        else:  # the empty pattern would also match the results of the earlier steps
            steps.append((f"re:^(?!{temporary_prefix}\\.)", f"{temporary_name}."))
    return [*steps, (temporary_prefix, "")]


def _simulate_steps(steps: Sequence[RenameRule], names: Collection[str]) -> dict[str, str] | None:
    """Map each name after `steps` to its original in `names`. Return None if a step fails."""
    originals = {name: name for name in names}
    for step in steps:
        try:
            moves = plan_renames(Names(originals, "the source"), [step])
        except SurgeryError:
            return None
        originals = {moves.get(name, name): original for name, original in originals.items()}
    return originals
