"""Losses from a table."""

import abc
import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from curvoco.base import checks
from curvoco.base.numerics import dot, matvec
from curvoco.base.pytrees import STATIC, StoredApart, pytree, replaced, store
from curvoco.envs import models, orders
from curvoco.envs.models import Example, LinearModel
from curvoco.sets import ConvexSet

LINKS = {"squared": models.squared, "logistic": models.logistic, "hinge": models.hinge}
ORDERS = ("given", "shuffled", "resampled")

_TWO_CLASS_LOSSES = ("logistic", "hinge")
_ENTRIES_WORTH_A_ROUND = 2**13  # past which the mean loss is not worked out in every round


class _Table(LinearModel):
    is_data = True

    order: str

    @property
    @abc.abstractmethod
    def _examples(self) -> tuple[Any, Any]: ...

    @property
    def max_rounds(self) -> float:
        return np.inf if self.order == "resampled" else len(self._examples[0])

    @property
    def mean_is_costly(self) -> bool:
        return np.size(self._examples[0]) > _ENTRIES_WORTH_A_ROUND

    def init(self, key: Array, domain: ConvexSet) -> Any:
        return orders.shuffle(key) if self.order == "shuffled" else ()

    def example(self, state: Any, key: Array, t: Array) -> Example:
        (features, targets), row = map(jnp.asarray, self._examples), t - 1
        if self.order == "shuffled":
            row = orders.shuffled_row(state, row, len(features))
        elif self.order == "resampled":
            row = orders.uniform_row(key, len(features))
        return _row(features, row), _row(targets, row)

    def expected_loss(self, state: Any) -> Callable[[Array], Array] | None:
        if self.order != "resampled":
            return None
        features, targets = map(jnp.asarray, self._examples)
        return lambda x: jnp.mean(jax.vmap(self.link)(matvec(features, x), targets))

    def gradient_bound(self, domain: ConvexSet) -> Array:
        return self._bound_over(*self._examples, domain)


def _row(table: Array, row: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(table, row, keepdims=False, allow_negative_indices=False)


class _Moments(NamedTuple):
    """The means of `v v'`, `y v` and `y^2`, which fix the mean squared loss."""

    features: Array
    mixed: Array
    targets: Array


@pytree
class Data(_Table):
    """A data set: a round's loss is `loss(<x, features[i]>, targets[i])` for one row `i`.

    `loss` is "squared" (with no half), "logistic", "hinge", or a convex function of the prediction
    and the target. For the middle two, labels are -1 and +1, or 0 and 1, which mean the same.
    `order` is "given" or "shuffled" for each seed, which both make one pass, or "resampled", which
    draws a row afresh each round and has pseudo-regret. `lipschitz` comes from the data and the
    set.
    """

    features: Any
    targets: Any
    loss: Any = field(metadata=STATIC)
    order: str = field(default="given", metadata=STATIC)
    width: Any = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        loss = _validate_loss(self._given_loss)
        features = _convert_table("features", self.features, ndim=2)
        targets = _convert_table("targets", self.targets, ndim=1)
        if len(targets) != len(features):
            raise ValueError(f"features has {len(features)} rows, but targets has {len(targets)}")
        checks.require_same_index(features=self.features, targets=self.targets)
        if loss in _TWO_CLASS_LOSSES:
            store(self, original_settings={"targets": targets})
            targets = _signs(targets, loss)
        store(self, features=features, targets=targets, loss=loss, width=None)
        store(self, order=checks.one_of("order", self.order, ORDERS))

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        loss: Any,
        order: str = "given",
        *,
        target: str | int | None = None,
        drop: str | int | Iterable[str | int] = (),
        header: bool | None = None,
        decimal: str | None = None,
        dim: int | None = None,
        zero_based: bool = False,
    ) -> Self:
        """A CSV or LIBSVM file, told apart by whether its first row has `index:value` entries.

        Args:
            target: the CSV column of the targets, by name or by index from 0. By default it is
                the only one named "target", "label", "class" or "y", or else, for a two-class
                loss, the only one with two values.
            drop: CSV columns to leave out, likewise.
            header: whether the CSV file's first row has names. Needed only if that is not plain.
            decimal: "." or ",". Needed only if commas could also be separating thousands.
            dim: the number of LIBSVM features; by default the largest index in the file.
            zero_based: whether LIBSVM indices start at 0. It is never guessed.
        """
        from curvoco.envs.reading import read_table  # pandas takes a while to import

        several = np.iterable(drop) and not isinstance(drop, str)
        dropped = [*drop] if several else [drop]  # type: ignore[misc]
        csv = {"target": target, "drop": dropped or None, "header": header, "decimal": decimal}
        with checks.naming(os.fspath(path)):
            libsvm = {"dim": dim, "zero_based": checks.flag("zero_based", zero_based)}
            two_class = _validate_loss(loss) in _TWO_CLASS_LOSSES
            return cls(*read_table(path, csv, libsvm, two_class), loss, order)

    def link(self, prediction: Array, target: Array) -> Array:
        loss = self._given_loss
        if self.width is not None:
            return models.hinge(prediction, target, self.width)
        return LINKS.get(loss, loss)(prediction, target)

    @property
    def mean_is_costly(self) -> bool:
        return super().mean_is_costly and not self._has_moments

    @property
    def loss_change(self) -> Any:  # type: ignore[override]
        if callable(self._given_loss):
            raise AttributeError("the change of a user's loss is not known")
        return super().loss_change

    def init(self, key: Array, domain: ConvexSet) -> Any:
        if not self._has_moments:
            return super().init(key, domain)
        v, y = map(jnp.asarray, self._examples)
        return _Moments(matvec(v.T, v) / len(y), matvec(y, v) / len(y), jnp.mean(y * y))

    def expected_loss(self, state: Any) -> Callable[[Array], Array] | None:
        if not self._has_moments:
            return super().expected_loss(state)
        return lambda x: dot(x, matvec(state.features, x) - 2 * state.mixed) + state.targets

    def mirrored(self) -> Self:
        return replaced(self, targets=-self.targets)

    def smoothed(self, width: Array) -> Self | None:
        return replaced(self, width=width) if self._given_loss == "hinge" else None

    @property
    def _given_loss(self) -> Any:
        return vars(self)["loss"]

    @property
    def _examples(self) -> tuple[Any, Any]:
        return self.features, self.targets

    @property
    def _has_moments(self) -> bool:
        rows, dim = self.features.shape
        return self._given_loss == "squared" and self.order == "resampled" and dim < rows


Data.loss = StoredApart("loss", LinearModel.loss)  # type: ignore[misc]


def _validate_loss(loss: Any) -> Any:
    return loss if callable(loss) else checks.one_of("loss", loss, LINKS)


def _convert_table(name: str, values: Any, ndim: int) -> Any:
    """An array, a data frame, a sparse matrix or booleans, as checked real numbers."""
    if checks.is_traced(values):
        return checks.reals(name, values, ndim)
    if not isinstance(values, np.ndarray | jax.Array | list | tuple):
        import pandas as pd  # these take a second to import
        from scipy.sparse import issparse
        from sklearn.utils import check_array

        for column, dtype in values.dtypes.items() if isinstance(values, pd.DataFrame) else ():
            if dtype.kind not in "biuf":
                raise TypeError(f"{name} must be numbers, but its column {column!r} holds {dtype}")
        with checks.naming(name):
            values = check_array(
                values, accept_sparse="csr", ensure_2d=False, ensure_all_finite=False
            )
        values = values.toarray() if issparse(values) else values
    array = checks.convert_array(name, values)
    with contextlib.suppress(ValueError, TypeError):  # checks.reals says what is wrong
        array = array.astype(float) if array.dtype.kind in "bO" else array
    return checks.reals(name, array, ndim)


def _signs(labels: Any, loss: str) -> Any:
    if not checks.is_traced(labels):
        low = 0 if np.any(labels == 0) and not np.any(labels == -1) else -1
        wanted = f"all -1 and +1, or all 0 and 1, for the {loss} loss"
        checks.require("targets", labels, (labels == low) | (labels == 1), wanted)
    return 2.0 * (labels > 0) - 1


@pytree
class Portfolio(_Table):
    """The losses `-ln <r, x>` for the rows `r` of `returns`, which are ratios of prices.

    On a simplex, regret is the log-wealth lost against the best fixed portfolio. Every `<r, x>`
    must be positive on the set. `order` is as for `Data`, but by default "resampled".
    """

    returns: Any
    order: str = field(default="resampled", metadata=STATIC)

    def __post_init__(self) -> None:
        returns = _convert_table("returns", self.returns, ndim=2)
        store(self, returns=checks.positive("returns", returns, ndim=2))
        store(self, order=checks.one_of("order", self.order, ORDERS))

    def link(self, prediction: Array, target: Array) -> Array:
        return -jnp.log(prediction)

    def flipped(self, z: Example) -> Example:
        raise ValueError("a Portfolio has no sign to flip. Give an attack of your own")

    def loss_change(self, new: Example, old: Example, domain: ConvexSet) -> Array:
        """An upper bound, from the ranges of the two wealths and of their difference."""
        wealths = jnp.array([models.prediction_range(z[0], domain)[0] for z in (new, old)])
        low, high = models.prediction_range(new[0] - old[0], domain)
        ratio = jnp.maximum(high / wealths[1], -low / wealths[0])
        return jnp.where(jnp.all(wealths > 0), jnp.log1p(ratio), jnp.inf)

    def check_game(self, domain: ConvexSet, rounds: int) -> None:
        if not checks.is_traced((self, domain)):
            with jax.core.eval_context():
                least = jax.vmap(lambda r: models.prediction_range(r, domain)[0])(self.returns)
                checks.require("the least <r, x> over the set", least, least > 0, "positive")

    @property
    def _examples(self) -> tuple[Any, Any]:
        return self.returns, self.returns[:, 0]  # the targets are not looked at
