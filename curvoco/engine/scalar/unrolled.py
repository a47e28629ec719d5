"""Several rounds in a straight line, for accelerators.

There every test of a loop or a branch is a trip to the host, which costs more than a round. So
rounds are played in bursts that guess: each inner loop gets a fixed number of passes, and after
a burst's first round each branch takes its cheapest case. A burst ends where that is the wrong one,
and a round whose loops needed longer is played again exactly, so the results are the exact loop's.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from curvoco.engine.scalar.emit import Emitter, LoopRun, selected, where
from curvoco.engine.scalar.graph import Node

_PASSES = 4  # enough for a projection in all but the first few rounds
_BURSTS_PER_TEST = 4  # XLA needs no trip to the host for a loop of known length


class UnrollingEmitter(Emitter):
    """The outermost scope, whose loop is the one over rounds."""

    def __init__(self, *scope: Any, burst: int) -> None:
        super().__init__(*scope)
        self._burst = burst

    def _loop(self, node: Node, *args: Array) -> list[Array]:
        plain = Emitter(self.values, self.varying, self.lanes)
        exact = LoopRun(plain, node)
        if exact.test(exact.first).shape or node.detail.idles:
            return plain.emit(node)

        def burst(_: Any, attempt: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            carry, going, spoiled = attempt[0], [jnp.asarray(True)], jnp.asarray(False)
            for i in range(self._burst):
                scope = _GuessingEmitter(self.values, self.varying, self.lanes, thorough=not i)
                guessed = LoopRun(scope, node).advance(carry)
                # A doubt that all seeds share ends the burst here; any other voids it at its end.
                shared = _either(doubt for doubt in scope.doubts if not doubt.shape)
                going.append(going[-1] & exact.test(carry) & ~shared)
                spoiled |= going[-1] & _either(scope.doubts)
                carry = where(going[-1], guessed, carry)
            void = jnp.any(spoiled)
            return where(void, attempt[0], carry), going[1] & ~void

        def bursts_then_one_exact(carry: list[Array]) -> list[Array]:
            bursts = functools.partial(lax.fori_loop, 0, _BURSTS_PER_TEST, burst)
            carry, _ = lax.while_loop(
                lambda attempt: attempt[1], bursts, (carry, jnp.asarray(True))
            )
            return lax.cond(exact.test(carry), exact.advance, list, carry)

        return lax.while_loop(exact.test, bursts_then_one_exact, exact.first)


def _either(flags: Iterable[Array]) -> Array:
    return functools.reduce(jnp.logical_or, flags, jnp.asarray(False))


class _GuessingEmitter(Emitter):
    """Emits no control flow, and lists the conditions under which that was wrong."""

    def __init__(self, *scope: Any, thorough: bool) -> None:
        super().__init__(*scope)
        self._thorough = thorough  # whether every case of a branch is worked out
        self.doubts: list[Array] = []

    def _branch(self, node: Node, index: Array) -> list[Array]:
        if index.shape or self._thorough:
            cases = [self._case_if(index == i, node, case) for i, case in enumerate(node.detail)]
            return selected(index, cases)
        costs = [len(self.pending(values)) for values in node.detail]
        cheapest = costs.index(min(costs))
        self.doubts.append(index != cheapest)
        return self._case(node, node.detail[cheapest])

    def _case_if(self, taken: Array, node: Node, values: Sequence[Node]) -> list[Array]:
        scope = self.inner({})
        scope.doubts = []
        results = scope._case(node, values)
        self.doubts += [taken & doubt for doubt in scope.doubts]
        return results

    def _loop(self, node: Node, *args: Array) -> list[Array]:
        run = LoopRun(self, node)
        carry = run.first
        for _ in range(_PASSES):
            carry = where(run.test(carry), run.advance(carry), carry)
        self.doubts.append(run.test(carry))
        return carry
