"""Low-rank approximations, with NumPy's exact SVD as the oracle."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsurgeon.numerics.low_rank import approximate_matrix, approximate_product

SPECTRA = {
    "flat": lambda indices: np.ones(len(indices)),
    "slow decay": lambda indices: indices**-0.5,
    "fast decay": lambda indices: indices**-2.0,
    "weak step": lambda indices: np.where(indices <= 8, 3.0, 1.0),
    "low rank": lambda indices: np.where(indices <= 8, 1.0, 1e-4),
}


def build_matrix(shape, spectrum, seed):
    generator = np.random.default_rng(seed)
    size = min(shape)
    left, right = (np.linalg.qr(generator.normal(size=(length, size))).Q for length in shape)
    return ((left * SPECTRA[spectrum](np.arange(1, size + 1))) @ right.T).astype(np.float32)


def assert_near_optimal(matrix, factors, rank, tolerance):
    values = np.linalg.svdvals(matrix.astype(np.float64))
    error = np.linalg.norm(matrix - factors.b @ factors.a)
    assert (factors.a.shape, factors.b.shape) == ((rank, matrix.shape[1]), (matrix.shape[0], rank))
    assert error <= (1 + tolerance) * np.linalg.norm(values[rank:]) + 1e-5 * values[0]
    assert factors.total_energy - factors.retained_energy == pytest.approx(error**2, abs=1e-5 * factors.total_energy)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), st.sampled_from(list(SPECTRA)), st.integers(1, 24))
def test_matrix_error_is_within_two_percent_of_optimum(shape, spectrum, rank):
    matrix = build_matrix(shape, spectrum, seed=rank)
    assert_near_optimal(matrix, approximate_matrix(matrix, rank), rank, tolerance=0.02)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 12), st.integers(1, 12))
def test_product_error_is_optimal(row_count, column_count, old_rank, rank):
    generator = np.random.default_rng(0)
    a = generator.standard_normal((old_rank, column_count), np.float32)
    b = generator.standard_normal((row_count, old_rank), np.float32)
    assert_near_optimal(b @ a, approximate_product(a, b, rank), rank, tolerance=0)


def test_zero_product_has_zero_approximation():
    factors = approximate_product(np.ones((4, 6), np.float32), np.zeros((5, 4), np.float32), 2)
    assert not (factors.b @ factors.a).any()
    assert factors.a.any(axis=1).all()  # so that training gives B a gradient
