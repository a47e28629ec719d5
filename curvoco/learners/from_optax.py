"""Any optax optimiser as a learner."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import checks
from curvoco.base.dataflow import is_float
from curvoco.base.jaxprs import is_key
from curvoco.base.pytrees import STATIC, is_numeric, pytree, store
from curvoco.learners.protocol import Problem

_UNEXPECTED_KEYWORD = re.compile(r"unexpected keyword argument '(\w+)'")


class OptaxState(NamedTuple):
    point: Array
    optimizer: Any


@pytree
class FromOptax:
    """An optax optimiser's step, followed by the Euclidean projection.

    `optimizer` is one such as `optax.adam(0.1)`. To sweep or differentiate its settings, or to name
    it in an experiment file, give the function or its name, and its arguments as `settings`:
    `FromOptax("adam", {"learning_rate": 0.1})`.

    An optimiser that takes `value`, `grad`, `value_fn`, `grad_fn` or `obj_fn` gets those of the
    round's loss. One that keeps a random key gets another in each trajectory, and one that takes
    per-example gradients gets a batch of one. There is no guarantee: the constants are the user's,
    and a preconditioned step would need a projection in its own norm to have one.
    To differentiate Adam through a zero gradient, set its `eps_root`.
    """

    optimizer: Any = field(metadata=STATIC)
    settings: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, str):
            store(self, optimizer=checks.one_of("optimizer", self.optimizer, _named_optimizers()))
        elif not callable(self.optimizer):
            checks.has_members("optimizer", self.optimizer, ["init", "update"], "optax.adam(0.1)")
            if self.settings is not None:
                raise ValueError("settings need optimizer to be a function or a name, as 'adam'")
        if self.settings is not None:
            if not isinstance(self.settings, Mapping):
                raise TypeError(f"settings must be a dict, got {checks.shown(self.settings)}")
            store(self, settings=dict(self.settings))
        with checks.naming("optimizer"):
            self._built()
        is_adadelta = self._get_factory() is _named_optimizers()["adadelta"]
        if is_adadelta and (self.settings or {}).get("learning_rate") is None:
            raise ValueError("adadelta needs learning_rate in settings: without one it ascends")

    def init(self, problem: Problem) -> OptaxState:
        center = jnp.asarray(problem.domain.center)
        first = self._built().init(center)
        if hasattr(first, "fast_state"):
            raise ValueError("optax.lookahead keeps two points, and a learner plays one")
        paths, structure = jax.tree.flatten_with_path(_widen_schedule_counts(first))
        leaves = [_reseed_leaf(*entry, problem, index) for index, entry in enumerate(paths)]
        return OptaxState(center, jax.tree.unflatten(structure, leaves))

    def predict(self, state: OptaxState) -> Array:
        return state.point

    def update(
        self,
        state: OptaxState,
        gradient: Array,
        problem: Problem,
        *,
        loss: Callable[[Array], Array] | None = None,
    ) -> OptaxState:
        x, optimizer = state.point, self._built()
        extras, inner = _create_extra_arguments(x, gradient, loss), state.optimizer
        # A game widens every float of a state, but optax relies on the dtypes that it chose.
        inner = jax.tree.map(_restore_dtype, inner, jax.eval_shape(optimizer.init, x))
        gradient = gradient[None] if _needs_batch_axis(inner) else gradient
        step, later = _call_update(optimizer.update, (gradient, inner, x), extras)
        if jnp.shape(step) != x.shape:
            raise ValueError(
                f"optimizer returned an update of shape {jnp.shape(step)} for a point of shape "
                f"{x.shape}"
            )
        return OptaxState(problem.domain.project(x + step), later)

    def describe_settings(self) -> dict[str, Any]:
        """The settings for a result. Those of a ready-made optimiser are in its closures."""
        if isinstance(self.optimizer, str) or callable(self.optimizer):
            return {"optimizer": self.optimizer, "settings": self.settings}
        return {"optimizer": _describe_closure(self.optimizer.update)}

    def _get_factory(self) -> Any:
        is_name = isinstance(self.optimizer, str)
        return _named_optimizers()[self.optimizer] if is_name else self.optimizer

    def _built(self) -> Any:
        factory = self._get_factory()
        return factory(**self.settings or {}) if callable(factory) else factory


def _create_extra_arguments(x: Array, gradient: Array, loss: Any) -> dict[str, Any]:
    if loss is None:
        return {"grad": gradient}

    # A line search rejects each further argument that `value_fn` does not name.
    def compute_value(x: Array, obj_fn: Any = None, grad_fn: Any = None) -> Array:
        return loss(x)

    def compute_gradient(x: Array, adversarial_step: int) -> Array:
        return jax.grad(loss)(x)

    functions = {"value_fn": compute_value, "grad_fn": compute_gradient, "obj_fn": loss}
    return {"grad": gradient, "value": loss(x), **functions}


def _call_update(update: Any, args: tuple[Any, ...], extras: dict[str, Any]) -> Any:
    """Omit the `extras` that it rejects, which a chain's signature does not show."""
    try:
        return update(*args, **extras)
    except TypeError as error:
        rejected = _UNEXPECTED_KEYWORD.search(str(error))
        if not rejected or rejected[1] not in extras:
            raise
    return _call_update(update, args, {k: v for k, v in extras.items() if k != rejected[1]})


def _restore_dtype(leaf: Any, initial: Any) -> Any:
    return jnp.asarray(leaf, initial.dtype) if is_float(initial) else leaf


def _needs_batch_axis(state: Any) -> bool:
    import optax

    def is_aggregate(node: Any) -> bool:
        return isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState)

    return any(map(is_aggregate, jax.tree.leaves(state, is_leaf=is_aggregate)))


def _widen_schedule_counts(state: Any) -> Any:
    """A user's schedule may multiply its count, so in a float64 run it gets an int64."""

    def has_count(node: Any) -> bool:
        return type(node).__name__ in ("ScaleByScheduleState", "WrappedScheduleState")

    def widen_count(node: Any) -> Any:
        return node._replace(count=node.count.astype(int)) if has_count(node) else node

    return jax.tree.map(widen_count, state, is_leaf=has_count)


def _reseed_leaf(path: Any, leaf: Any, problem: Problem, index: int) -> Any:
    if is_key(leaf):
        return problem.part(index).key
    if jax.tree_util.keystr(path).endswith("key") and jnp.result_type(leaf) == jnp.uint32:
        return jax.random.bits(problem.part(index).key, leaf.shape, leaf.dtype)  # a legacy key
    return leaf


def _describe_closure(value: Any, depth: int = 8) -> Any:
    """Numbers and text as they are, and a function as those that it captures, to this `depth`."""
    if is_numeric(value) or isinstance(value, int | str):
        return value
    if depth and callable(getattr(value, "init", None)) and hasattr(value, "update"):
        return _describe_closure(value.update, depth - 1)
    if depth and isinstance(value, tuple | list):
        return [_describe_closure(item, depth - 1) for item in value]
    if not (depth and inspect.isroutine(value)):
        return None
    captured: Any = vars(value.__self__) if inspect.ismethod(value) else {}
    captured = inspect.getclosurevars(value).nonlocals if inspect.isfunction(value) else captured
    parts = {name: _describe_closure(part, depth - 1) for name, part in captured.items()}
    kind = value.__qualname__.split(".")[0]
    if kind == "with_extra_args_support":
        return parts["tx"]
    return {name: part for name, part in parts.items() if part is not None} | {"kind": kind}


@functools.cache
def _named_optimizers() -> dict[str, Callable[..., Any]]:
    """The `scale_by_*` functions may take a learning rate too, but are only parts of optimisers."""
    import optax  # it takes a while to import

    return {
        name: function
        for module in (optax.contrib, optax)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if {"learning_rate", "max_learning_rate"} & set(inspect.signature(function).parameters)
        and not name.startswith(("_", "scale_by_"))
    }
