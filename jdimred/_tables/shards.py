"""Arrays that lie across devices: each device works on its own part, and only sums cross."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as Spec
from jax.tree_util import Partial

from jdimred._numerics.table import ArrayTable, Carry, constant, working_dtype, zeros_like_tree
from jdimred._tables import placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardTable(ArrayTable):
    """One device's rows ``x``, inside ``shard_map``. The weights and labels are those of all."""

    axes: tuple[str, ...] = field(metadata={"static": True})

    @property
    def _first(self) -> Array:
        return lax.axis_index(self.axes) * len(self.x)

    def _own(self, vector: Array) -> Array:
        return lax.dynamic_slice_in_dim(vector, self._first, len(self.x))

    @property
    def _shard(self) -> ArrayTable:
        return ArrayTable(self.x, self._own(self.weights), self._own(self.labels))

    def take(self, indices: Array) -> Array:
        own = jnp.minimum(indices, self.n_rows - 1) - self._first
        here = (own >= 0) & (own < len(self.x))
        return lax.psum(jnp.where(here[:, None], self._shard.take(own), 0), self.axes)

    def whole(self) -> Array:
        return lax.all_gather(self._shard.whole(), self.axes, tiled=True)

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        def turn(index: Array, carry: Carry) -> Carry:
            is_mine, own = index * len(self.x) == self._first, partial(self._shard.fold, step)
            mine = lax.cond(is_mine, partial(own, width=width), zeros_like_tree, carry)
            return lax.psum(mine, self.axes)

        return lax.fori_loop(0, self.n_rows // len(self.x), turn, carry)

    def sum(self, term: Partial, width: int = 0) -> Any:
        return lax.psum(self._shard.sum(term, width), self.axes)


def is_sharded(x: Any) -> bool:
    """Whether ``x`` lies on several devices, or carries the explicit axes of a mesh in its type."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return False
    on_mesh = isinstance(x.sharding, NamedSharding)
    return on_mesh and (len(x.devices()) > 1 or bool(x.sharding.mesh.explicit_axes))  # type: ignore[attr-defined]


def by_first_axis(x: Array) -> NamedSharding:
    """The layout of ``x`` with only its first axis cut, on a mesh whose axes are automatic."""
    sharding: Any = x.sharding
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    axes = (sharding.spec and sharding.spec[0]) or ()
    return NamedSharding(mesh, Spec((axes,) if isinstance(axes, str) else tuple(axes)))


def on_mesh_of(x: Array) -> AbstractContextManager[Any]:
    return jax.set_mesh(by_first_axis(x).mesh)  # type: ignore[arg-type]


def resharded(x: Array) -> Array:
    """``x`` as the functions here expect it. Rows that were cut only by row do not move."""
    return jax.device_put(x, by_first_axis(x))


def member(xs: Array, index: int) -> np.ndarray:
    """``xs[index]``, on the host."""
    with on_mesh_of(xs):
        return placement.to_numpy(resharded(xs)[index])


def local(tree: Any) -> Any:
    """This process's copy of a tree that every device holds."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


@cache
def _fit_over(fit: Any, layout: NamedSharding) -> Callable[..., Any]:
    axes = layout.spec[0] or ()
    axes = (axes,) if isinstance(axes, str) else axes

    def sharded(x: Array, *labels: Any, weights: Any, **settings: Any) -> Any:
        dtype = working_dtype(settings.get("dtype") or x.dtype)
        weights = constant(len(x), 1, dtype) if weights is None else weights.astype(dtype)
        codes = constant(len(x), 0, jnp.int32) if not labels or labels[0] is None else labels[0]

        def own(part: Array, weights: Array, codes: Array) -> Any:
            rows = (partial(ShardTable, axes=axes) if axes else ArrayTable)(part, weights, codes)
            return fit(rows, *(codes for _ in labels), **settings)

        return _on_each(own, layout, (layout.spec, Spec(), Spec()), Spec())(x, weights, codes)

    return sharded


def fit_over(fit: Any, x: Array) -> Callable[..., Any]:
    """A core ``fit`` for tables that are resharded out as ``x`` is."""
    return _fit_over(fit, by_first_axis(x))


def _on_each(function: Callable[..., Any], layout: NamedSharding, given: Any, made: Any) -> Any:
    specs = {"in_specs": given, "out_specs": made}
    return jax.shard_map(function, mesh=layout.mesh, check_vma=False, **specs)


@cache
def map_over(function: Callable[..., Any], layout: NamedSharding, shared: int) -> Any:
    def sharded(*data: Any, **settings: Any) -> Any:
        specs = (Spec(),) * shared + (layout.spec,) * (len(data) - shared)
        each = _on_each(lambda *own: function(*own, **settings), layout, specs, layout.spec)
        return each(*data)

    return sharded
