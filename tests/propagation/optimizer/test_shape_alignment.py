from itertools import combinations, product

from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsurgeon.propagation.optimizer.shape_alignment import align_parameters_by_shape


def iter_valid_alignments(groups, shapes):
    def iter_group_matches(group):
        for weights in combinations(range(len(shapes)), len(group)):
            if all(
                expected in (None, shapes[weight_index]) for expected, weight_index in zip(group, weights, strict=True)
            ):
                yield weights

    for chosen in product(*map(iter_group_matches, groups)):
        alignment = {
            weight_index: (number, index_in_group)
            for number, group_choice in enumerate(chosen)
            for index_in_group, weight_index in enumerate(group_choice)
        }
        if len(alignment) == sum(map(len, groups)):
            yield alignment


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from([0, 0, 1, 1, 2, None]), st.integers(0, 5)), max_size=8))
def test_clusters_include_every_valid_alignment(weights):
    shapes = [(size,) for size, _, _ in weights]
    groups = [
        [(size,) if has_state else None for size, group_choice, has_state in weights if group_choice == n]
        for n in range(3)
    ]
    clusters = align_parameters_by_shape(groups, shapes, None)
    allowed = {
        weight_index: {*cluster.refs, *cluster.shapeless_refs}
        for cluster in clusters
        for weight_index in cluster.weight_indices
    }
    for alignment in iter_valid_alignments(groups, shapes):
        assert all(ref in allowed[weight_index] for weight_index, ref in alignment.items())
        assert all(
            alignment.get(cluster.weight_indices[0]) == cluster.refs[0] for cluster in clusters if cluster.is_exact
        )
        for cluster in clusters:
            assert set(cluster.refs) <= {alignment.get(weight_index) for weight_index in cluster.weight_indices}


def test_alignment_fails_for_other_shapes_or_order():
    assert align_parameters_by_shape([[(1,), (3,)]], [(1,), (2,)], None) is None
    assert align_parameters_by_shape([[(2,), (1,)]], [(1,), (2,)], None) is None


def test_unordered_alignment_sorts_layers_by_number():
    clusters = align_parameters_by_shape([[(4,)] * 3], [(4,)] * 3, ["h.1.w", "h.10.w", "h.2.w"])
    assert [(cluster.weight_indices, cluster.refs) for cluster in clusters] == [
        ([0], [(0, 0)]),
        ([2], [(0, 1)]),
        ([1], [(0, 2)]),
    ]
