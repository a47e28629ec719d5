"""Have XLA's CPU back end compile a whole loop as one function, not as many small kernels.

XLA marks small loops for this itself, with the attribute set here. A release that ignores the
attribute is only slower.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

from curvoco.base.jaxprs import words

# Library kernels cannot be called from within the function.
ONE_FUNCTION_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": ""}


def as_one_function(function: Callable[..., Any]) -> Callable[..., tuple[Any, Array]]:
    """The function, with a second output that is of no use but must be kept.

    That output reads every argument, because XLA aborts the process if one is never read.
    """

    def marked(*args: Any) -> tuple[Any, Array]:
        leaves, structure = jax.tree.flatten(args)

        def reading_every_argument(passed: list[Array]) -> tuple[Any, Array]:
            rest = iter(passed)  # an empty array cannot be read, so it is made here instead
            inner = [next(rest) if x.size else jnp.zeros(x.shape, x.dtype) for x in leaves]
            read = sum(words(leaf).ravel()[0].astype(jnp.float32) for leaf in passed)
            return function(*jax.tree.unflatten(structure, inner)), jnp.asarray(read)

        outputs, read = jax.jit(reading_every_argument)([leaf for leaf in leaves if leaf.size])
        return outputs, set_xla_metadata(read, xla_cpu_small_call="true", inlineable="false")

    return marked
