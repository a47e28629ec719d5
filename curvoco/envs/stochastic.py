"""Independent losses from a user's own sampler."""

from collections.abc import Callable
from dataclasses import KW_ONLY, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from curvoco.base import checks
from curvoco.base.calculus import is_affine
from curvoco.base.pytrees import STATIC, pytree, store
from curvoco.envs.protocol import Independent, check_shape, linear_loss
from curvoco.sets import ConvexSet


@pytree
class Stochastic(Independent):
    """Independent losses `loss(x, z)`, by default `<z, x>`, with `z = sample(key)` each round.

    `lipschitz` bounds the norm of the gradients. Pseudo-regret needs the exact mean: `mean` is
    `E[z]`, for a loss that is linear in `z`, or `mean_loss(x)` is `E[loss(x, z)]`.
    """

    sample: Callable[[Array], Any] = field(metadata=STATIC)
    loss: Any = field(default=None, metadata=STATIC)
    _: KW_ONLY
    lipschitz: Any
    mean: Any = None
    mean_loss: Callable[[Array], Array] | None = field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        # A subclass may define it as a method, which a copy must not leave bound to the original.
        method = type(self).loss
        if getattr(self.loss, "__func__", self.loss) in (None, method):
            store(self, loss=linear_loss if method is None else method.__get__(self))
        optional = [] if self.mean_loss is None else ["mean_loss"]
        for name in ["sample", "loss", *optional]:
            checks.function(name, getattr(self, name))
        store(self, lipschitz=checks.positive("lipschitz", self.lipschitz))
        if self.mean is not None:
            if self.mean_loss is not None:
                raise ValueError("give mean or mean_loss, not both")
            store(self, mean=checks.reals("mean", self.mean))

    def expected_loss(self, state: tuple[()]) -> Callable[[Array], Array] | None:
        return self.mean_loss if self.mean is None else self._loss_at_mean

    def gradient_bound(self, domain: ConvexSet) -> Any:
        return self.lipschitz

    def _loss_at_mean(self, x: Array) -> Array:
        mean = jnp.asarray(self.mean, x.dtype)
        if self.loss is linear_loss:
            check_shape("mean", mean, x)
        elif not is_affine(lambda z, x: jax.grad(self.loss)(x, z), mean, x):
            raise ValueError(
                "mean does not fix the expected loss, because loss is not linear in z. "
                "Give mean_loss instead"
            )
        return self.loss(x, mean)
