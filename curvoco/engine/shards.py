"""One function on each of this process's devices, by JAX's sharding. They exchange nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from curvoco.base.jax_config import get_local_devices

SAME, EACH = jax.P(), jax.P("seeds")


def along_last(ndim: int) -> Any:
    return jax.P(*[None] * (ndim - 1), "seeds")


class Shards:
    def __init__(self, devices: int) -> None:
        self._mesh = Mesh(np.array(get_local_devices()[:devices]), ("seeds",))

    def jit(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        if self._mesh.size == 1:
            return jax.jit(function)
        specs = {"in_specs": in_specs, "out_specs": out_specs}
        placed = tuple(NamedSharding(self._mesh, spec) for spec in in_specs)
        sharded = jax.shard_map(function, mesh=self._mesh, check_vma=False, **specs)
        return jax.jit(sharded, in_shardings=placed)

    def copy_to_all(self, array: Any) -> jax.Array:
        return jax.device_put(
            array, NamedSharding(self._mesh, SAME) if self._mesh.size > 1 else None
        )

    def own(self, tree: Any) -> Any:
        """Arrays of any shape, as one device's share of an `EACH` output."""
        return tree if self._mesh.size == 1 else jax.tree.map(lambda leaf: leaf[None], tree)

    def opened(self, tree: Any) -> Any:
        """The inverse of `own`."""
        return tree if self._mesh.size == 1 else jax.tree.map(lambda leaf: leaf[0], tree)
