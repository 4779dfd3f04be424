"""The best low-rank approximation of a matrix, as the two factors of a LoRA.

Each function finds an orthonormal basis that contains the leading right singular vectors, and then solves the small
problem in that basis exactly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ckptsurgeon.tensors.byte_sources import Array
from ckptsurgeon.tensors.threads import map_in_threads

MAX_SINGLE_THREAD_ELEMENTS = 1 << 22  # a larger matrix is multiplied on several threads
_BLOCK_COUNT = 8  # of a larger matrix; it is a constant, so that the result does not depend on the core count
_MIN_OVERSAMPLING = 16
_ITERATION_COUNT = 3  # on real fine-tunes, the error is then within 0.4% of the minimum


class LowRankFactors(NamedTuple):
    """The approximation `b @ a` of a matrix. Each factor has the square roots of the singular values."""

    a: Array  # (rank, columns)
    b: Array  # (rows, rank)
    retained_energy: float  # the squared Frobenius norm of `b @ a`
    total_energy: float  # the squared Frobenius norm of the matrix

    def transpose(self) -> LowRankFactors:
        return self._replace(a=self.b.T, b=self.a.T)


def approximate_matrix(matrix: Array, rank: int) -> LowRankFactors:
    """Approximate `matrix` by subspace iteration from a seeded random basis, or exactly if `rank` is large.

    Raises:
        FloatingPointError: `matrix` contains NaN or inf, or its norm overflows.
    """
    row_count, column_count = matrix.shape
    if row_count < column_count:
        return approximate_matrix(matrix.T, rank).transpose()
    total_energy = _compute_energy(matrix)
    blocks = np.array_split(matrix, _BLOCK_COUNT if matrix.size > MAX_SINGLE_THREAD_ELEMENTS else 1)
    basis_size = rank + max(rank, _MIN_OVERSAMPLING)
    if 2 * basis_size >= column_count:
        return _truncate_projection(blocks, None, rank, total_energy)
    basis = np.random.default_rng(0).standard_normal((column_count, basis_size), matrix.dtype)
    for _ in range(_ITERATION_COUNT):
        basis = _refine_basis(blocks, basis)
    projections = map_in_threads(lambda block: block @ basis, blocks)
    return _truncate_projection(projections, basis, rank, total_energy)


def approximate_product(a: Array, b: Array, rank: int) -> LowRankFactors:
    """Return the exact best approximation of `b @ a`, without forming that product. Raises as `approximate_matrix`."""
    _compute_energy(a)
    _compute_energy(b)
    basis, triangle = np.linalg.qr(a.T)
    projection = b @ triangle.T
    return _truncate_projection([projection], basis, rank, _compute_energy(projection))


def _compute_energy(matrix: Array) -> float:
    """Return the squared Frobenius norm of `matrix`. Raises if it is not finite."""
    rows = matrix.T if matrix.flags.f_contiguous else matrix
    with np.errstate(all="ignore"):
        energy = float(np.vecdot(rows, rows).sum(dtype=np.float64))
    if not np.isfinite(energy):
        raise FloatingPointError(f"the squared norm is {energy}")
    return energy


def _refine_basis(blocks: Sequence[Array], basis: Array) -> Array:
    """Return an orthonormal basis of `matrix.T @ matrix @ basis`, where `blocks` are the rows of the matrix."""
    products = map_in_threads(lambda block: block.T @ (block @ basis), blocks)
    return np.asarray(np.linalg.qr(np.sum(products, axis=0)).Q)


def _compute_gram_matrix(block: Array) -> Array:
    block = block.astype(np.float64)  # squaring halves the number of significant digits
    gram_matrix: Array = block.T @ block
    return gram_matrix


def _truncate_projection(
    blocks: Sequence[Array], basis: Array | None, rank: int, total_energy: float
) -> LowRankFactors:
    """Return the leading `rank` components of `concatenate(blocks) @ basis.T`. None is the identity `basis`."""
    dtype = blocks[0].dtype
    eigenvalues, eigenvectors = np.linalg.eigh(sum(map(_compute_gram_matrix, blocks)))
    energies = np.maximum(eigenvalues[::-1][:rank], 0)
    rotation = eigenvectors[:, ::-1][:, :rank]
    # Any positive scale gives the same product, so a singular value of zero can be raised to rounding level.
    min_energy = energies[0] * np.finfo(np.float64).eps or 1.0
    scales = np.maximum(energies, min_energy) ** 0.25
    b_rotation = (rotation / scales).astype(dtype)
    b = np.concatenate(map_in_threads(lambda block: block @ b_rotation, blocks))
    a = (rotation * scales).T.astype(dtype)
    if basis is not None:
        a = a @ basis.T
    missing_count = rank - len(energies)
    if missing_count:
        a = np.pad(a, ((0, missing_count), (0, 0)))
        b = np.pad(b, ((0, 0), (0, missing_count)))
    return LowRankFactors(a, b, min(float(energies.sum()), total_energy), total_energy)
