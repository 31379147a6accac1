"""The product of a tile's columns with the kernel, and its two transposes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dcn._static.sizes import wide_dtype
from jax_dcn._static.spec import Spec


def is_depthwise(spec: Spec, kernel: jax.Array) -> bool:
    return kernel.shape[1:] == (1, spec.feature_groups)


class Filter:
    """Columns are `(groups, T, K, C / groups)`, and rows of the result `(T, F)`."""

    def __init__(
        self, spec: Spec, kernel: jax.Array, column_dtype: Any, transposes_cotangent: bool = False
    ) -> None:
        self.transposes_cotangent = transposes_cotangent
        self.kernel, self.column_dtype = kernel, column_dtype
        self.groups, self.precision = spec.feature_groups, spec.precision
        # (groups, K * C / groups, F / groups)
        self.matrices = self._by_group(kernel.reshape(-1, kernel.shape[-1]))

    def _by_group(self, matrix: jax.Array) -> jax.Array:
        rows, width = matrix.shape
        return matrix.reshape(rows, self.groups, width // self.groups).swapaxes(0, 1)

    def _from_groups(self, matrices: jax.Array) -> jax.Array:
        return lax.collapse(matrices.swapaxes(0, 1), 1)

    def _column_matrices(self, columns: jax.Array) -> jax.Array:
        return lax.collapse(columns, 2).astype(self.kernel.dtype)

    def _product(self, a: jax.Array, b: jax.Array, axes: tuple[int, int], dtype: Any) -> jax.Array:
        options: dict[str, Any] = {"precision": self.precision, "preferred_element_type": dtype}
        if self.groups == 1:
            contracted = ((axes[0] - 1,), (axes[1] - 1,))
            return lax.dot_general(a[0], b[0], (contracted, ((), ())), **options)[None]
        return lax.dot_general(a, b, (((axes[0],), (axes[1],)), ((0,), (0,))), **options)

    def apply(self, columns: jax.Array) -> jax.Array:
        return self._from_groups(
            self._product(self._column_matrices(columns), self.matrices, (2, 1), self.column_dtype)
        )

    def columns_cotangent(self, cotangent: jax.Array) -> jax.Array:
        product = self._product(self._by_group(cotangent), self.matrices, (2, 2), self.column_dtype)
        return product.reshape(*product.shape[:2], *self.kernel.shape[:2])

    def kernel_cotangent(self, columns: jax.Array, cotangent: jax.Array) -> jax.Array:
        matrices, wide = self._column_matrices(columns), wide_dtype(cotangent.dtype)
        rows, axis = self._by_group(cotangent), 1
        if self.transposes_cotangent:
            # XLA would undo the transpose by choosing a layout, which a flat array does not have.
            rows, axis = rows.swapaxes(1, 2), 2
            rows = lax.optimization_barrier(rows.ravel()).reshape(rows.shape)
        product = self._product(matrices, rows, (1, axis), wide)
        return self._from_groups(product).reshape(self.kernel.shape)


class DepthwiseFilter:
    """The transposes for a kernel `(K, 1, C)`, on columns `(1, T, K, C)`. Samplers apply it."""

    def __init__(self, kernel: jax.Array) -> None:
        self.kernel, self.wide = kernel, wide_dtype(kernel.dtype)

    def columns_cotangent(self, cotangent: jax.Array) -> jax.Array:
        weights = self.kernel.astype(self.wide).swapaxes(0, 1)
        return (cotangent.astype(self.wide)[:, None] * weights)[None]

    def kernel_cotangent(self, columns: jax.Array, cotangent: jax.Array) -> jax.Array:
        products = columns[0].astype(self.wide) * cotangent.astype(self.wide)[:, None]
        return jnp.sum(products, 0)[:, None]
