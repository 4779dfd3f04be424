import torch
from hypothesis import example, given
from hypothesis import strategies as st

import ckptsurgeon as cs
from ckptsurgeon.names.rename_rules import plan_renames
from ckptsurgeon.names.selectors import Names
from ckptsurgeon.names.suggestions.likely_renames import infer_renames


def build_blocks(prefix, parts):
    return {
        f"{prefix}.{number}.{part}.weight": torch.zeros(shape) for number in range(4) for part, shape in parts.items()
    }


def test_match_infers_general_rules_and_reports_ambiguity():
    source = cs.open(
        build_blocks("encoder.layer", {"query": (4, 4), "key": (4, 4), "up": (8, 4), "foo": (3,), "bar": (3,)})
    )
    renames = source.match(
        build_blocks("blocks", {"attn.k_proj": (4, 4), "attn.q_proj": (4, 4), "fc1": (8, 4), "x": (3,), "y": (3,)})
    )
    assert sorted(renames.rules) == [
        ("encoder.layer.{i}.key", "blocks.{i}.attn.k_proj"),
        ("encoder.layer.{i}.query", "blocks.{i}.attn.q_proj"),
        ("encoder.layer.{i}.up", "blocks.{i}.fc1"),
    ]
    assert len(renames.pairs) == 12 and "# ambiguous pairing between" in str(renames)


NAMES = st.dictionaries(st.text("ab0.", max_size=3), st.sampled_from([(2,), (3,)]), max_size=3)


@given(NAMES, NAMES)
@example({"a": (3,)}, {"": (3,)})
def test_inferred_rules_reproduce_pairs_for_arbitrary_names(source, target):
    renames = infer_renames(source, target)
    moves = plan_renames(Names(source, "the source"), renames.rules)
    assert {old: moves.get(old, old) for old in renames.pairs} == renames.pairs
