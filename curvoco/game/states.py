"""A learner's or environment's state must keep one form, so that it can be carried in a loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base.pytrees import cast


class UnsteadyState(TypeError):
    pass


def as_arrays(state: Any) -> Any:
    return jax.tree.map(jnp.asarray, cast(state, float))


def _same_structure(*trees: Any) -> bool:
    return len({jax.tree.structure(tree) for tree in trees}) == 1


def settled(state: Any, advance: Any) -> Any:
    """A first state in the types it will keep: a 0 becomes a float if a round makes it one."""
    state = as_arrays(state)
    if not any(leaf.weak_type for leaf in jax.tree.leaves(jax.tree.map(jax.typeof, state))):
        return state
    later = jax.eval_shape(advance, state)
    if not _same_structure(state, later):
        return state  # the first round reports it
    return jax.tree.map(
        lambda old, new: old.astype(new.dtype) if jax.typeof(old).weak_type else old, state, later
    )


def in_form_of(before: Any, after: Any, source: str) -> Any:
    """The next state, checked to have the form of the last."""
    if not _same_structure(before, after):
        raise UnsteadyState(
            f"{source} must return a state with the structure that init gave it: expected "
            f"{jax.tree.structure(before)}, got {jax.tree.structure(after)}"
        )

    def checked(path: Any, old: Array, new: Any) -> Array:
        new = jnp.asarray(new, old.dtype if isinstance(new, int) else None)
        if {str(old.dtype), str(new.dtype)} == {"int32", "int64"}:  # one type in 32-bit mode
            new = new.astype(old.dtype)
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise UnsteadyState(
                f"{source} changed state{jax.tree_util.keystr(path)} from {old.dtype}"
                f"{list(old.shape)} to {new.dtype}{list(new.shape)}; init must give the final form"
            )
        return new

    return jax.tree.map_with_path(checked, before, cast(after, float))
