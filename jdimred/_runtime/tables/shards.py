"""Arrays that lie across devices: each device works on its own part, and only sums cross."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec
from jax.tree_util import Partial

from jdimred._numerics.tables.rows import ArrayRows, Carry, constant, working_dtype
from jdimred._runtime import calls, placement


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ShardRows(ArrayRows):
    """One device's rows ``x``, inside ``shard_map``. The weights and labels are those of all."""

    axes: tuple[str, ...] = field(metadata={"static": True})

    @property
    def _first(self) -> Array:
        return lax.axis_index(self.axes) * len(self.x)

    @property
    def _own(self) -> ArrayRows:
        vectors = (self.weights, self.labels)
        return ArrayRows(
            self.x, *(lax.dynamic_slice_in_dim(v, self._first, len(self.x)) for v in vectors)
        )

    def take(self, indices: Array) -> Array:
        own = jnp.minimum(indices, self.n_rows - 1) - self._first
        here = (own >= 0) & (own < len(self.x))
        return lax.psum(jnp.where(here[:, None], self._own.take(own), 0), self.axes)

    def whole(self) -> Array:
        return lax.all_gather(self._own.whole(), self.axes, tiled=True)

    def fold(self, step: Partial, carry: Carry, width: int = 0) -> Carry:
        def turn(index: Array, carry: Carry) -> Carry:
            mine = lax.cond(
                index * len(self.x) == self._first,
                lambda: self._own.fold(step, carry, width),
                lambda: jax.tree.map(jnp.zeros_like, carry),
            )
            return lax.psum(mine, self.axes)

        return lax.fori_loop(0, self.n_rows // len(self.x), turn, carry)

    def sum(self, term: Partial, width: int = 0) -> Any:
        return lax.psum(self._own.sum(term, width), self.axes)


def is_spread(x: Any) -> bool:
    """Whether ``x`` lies on a mesh, which may have a single device."""
    return (
        isinstance(x, jax.Array)
        and not isinstance(x, jax.core.Tracer)
        and isinstance(x.sharding, NamedSharding)
    )


def _by_first_axis(x: Array) -> NamedSharding:
    """The layout of ``x`` with only its first axis cut, on a mesh whose axes are automatic."""
    sharding: Any = x.sharding
    mesh = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
    axes = (sharding.spec and sharding.spec[0]) or ()
    return NamedSharding(mesh, Spec((axes,) if isinstance(axes, str) else tuple(axes)))


def on_mesh_of(x: Array) -> AbstractContextManager[Any]:
    return jax.set_mesh(_by_first_axis(x).mesh)  # type: ignore[arg-type]


def laid(x: Array) -> Array:
    """``x`` as the functions here expect it. Rows that were cut only by row do not move."""
    return jax.device_put(x, _by_first_axis(x))


def member(xs: Array, index: int) -> np.ndarray:
    """``xs[index]``, on the host."""
    with on_mesh_of(xs):
        return placement.to_numpy(laid(xs)[index])


def local(tree: Any) -> Any:
    """This process's copy of a tree that every device holds."""
    return jax.tree.map(lambda leaf: leaf.addressable_data(0), tree)


@cache
def _fit_over(fit: Any, layout: NamedSharding) -> Callable[..., Any]:
    axes = layout.spec[0] or ()
    axes = (axes,) if isinstance(axes, str) else axes

    def spread(x: Array, *labels: Any, weights: Any, **settings: Any) -> Any:
        dtype = working_dtype(settings.get("dtype") or x.dtype)
        weights = constant(len(x), 1, dtype) if weights is None else weights.astype(dtype)
        codes = constant(len(x), 0, jnp.int32) if not labels or labels[0] is None else labels[0]

        def own(part: Array, weights: Array, codes: Array) -> Any:
            rows = (
                ShardRows(part, weights, codes, axes) if axes else ArrayRows(part, weights, codes)
            )
            return fit(rows, *(codes for _ in labels), **settings)

        return _on_each(own, layout, (layout.spec, Spec(), Spec()), Spec())(x, weights, codes)

    return spread


def fit_over(fit: Any, x: Array) -> Callable[..., Any]:
    """A core ``fit`` for tables that are laid out as ``x`` is."""
    return _fit_over(fit, _by_first_axis(x))


def _on_each(function: Callable[..., Any], layout: NamedSharding, given: Any, made: Any) -> Any:
    return jax.shard_map(
        function, mesh=layout.mesh, in_specs=given, out_specs=made, check_vma=False
    )


@cache
def _map_over(function: Callable[..., Any], layout: NamedSharding, shared: int) -> Any:
    def spread(*data: Any, **settings: Any) -> Any:
        specs = (Spec(),) * shared + (layout.spec,) * (len(data) - shared)
        each = _on_each(lambda *own: function(*own, **settings), layout, specs, layout.spec)
        return each(*data)

    return spread


def map_parts(
    function: Callable[..., Any],
    x: Array,
    data: tuple[Any, ...],
    shared: int = 0,
    settings: calls.Settings | None = None,
) -> Any:
    """``function(*data)`` on each device's part of the first axis, as that of ``x`` is cut.

    Every device gets the first ``shared`` arguments whole. The result lies as ``x`` does.
    """
    layout, given = _by_first_axis(x), x.sharding
    data = tuple(laid(x) if part is x else placement.to_host(part) for part in data)
    with on_mesh_of(x):
        result = calls.call(_map_over(function, layout, shared), *data, settings=settings)
    return jax.device_put(result, NamedSharding(given.mesh, layout.spec))  # type: ignore[attr-defined]
