"""A graph of operations on one trajectory's numbers, with repeated work merged as it is built."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from curvoco.base import jaxprs

MAX_OPERATIONS = 60_000
_MAX_PICKS = 500_000  # most are never emitted, but each takes time to make

# Index arithmetic on constants is done here, so that a fixed index stays fixed. Floating-point
# arithmetic is left to XLA, whose rounding the engines must share.
_FOLDED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "and": np.bitwise_and,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.invert,
    "or": np.bitwise_or,
    "sub": np.subtract,
}


class Unsupported(Exception):
    """The program uses something that the scalar engine cannot express."""


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One number, or with `size > 0` a pack: that many numbers which are treated alike."""

    kind: str
    args: tuple["Node", ...]
    detail: Any
    dtype: Any
    size: int
    order: int  # every node comes after all that it reads
    inputs: frozenset["Node"]  # the inputs and loop variables that it depends on

    @property
    def reads(self) -> tuple["Node", ...]:
        """Its arguments, and for a branch also what it may compute."""
        return (*self.args, *itertools.chain(*self.detail)) if self.kind == "branch" else self.args

    @property
    def needs(self) -> tuple["Node", ...]:
        """What it reads, and for a loop also what its body gives."""
        body = (self.detail.test, *self.detail.updates) if self.kind == "loop" else ()
        return (*self.reads, *body)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    carried: tuple[Node, ...]
    test: Node
    updates: tuple[Node, ...]
    idles: bool  # whether the updates change nothing once the test has failed

    def varying(self, initial: Sequence[Node], outer: frozenset[Node]) -> frozenset[Node]:
        """The carried nodes that may differ between seeds, given the inputs that do."""
        varying: frozenset[Node] = frozenset()
        while True:
            sources = outer | varying
            found = frozenset(
                carried
                for carried, first, update in zip(self.carried, initial, self.updates, strict=False)
                if sources & (first.inputs | update.inputs | self.test.inputs)
            )
            if found == varying:
                return varying
            varying = found


def get_identity(name: str, dtype: np.dtype) -> np.ndarray:
    """The identity element of the binary primitive `name`: the reduction of an empty array."""
    if name not in ("max", "min"):
        return np.asarray({"add": 0, "and": -1, "mul": 1, "or": 0, "xor": 0}[name]).astype(dtype)
    if dtype.kind in "iu":
        return np.asarray(np.iinfo(dtype).min if name == "max" else np.iinfo(dtype).max, dtype)
    highest = np.asarray(np.inf, dtype)
    return highest if name == "min" else np.negative(highest) if dtype.kind == "f" else ~highest


def _convert_constant(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """XLA's conversion: a float saturates at the limits of an integer dtype, and NaN becomes 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = value.astype(dtype)
        if value.dtype.kind != "f" or dtype.kind not in "iu":
            return converted
        limits, wide = np.iinfo(dtype), value.astype(np.float64)
    conditions = [np.isnan(wide), wide <= float(limits.min), wide >= float(limits.max)]
    return np.select(conditions, list(np.array([0, limits.min, limits.max], dtype)), converted)


def ancestry(
    roots: Iterable[Node], known: Container[Node], parents: Callable[[Node], Iterable[Node]]
) -> list[Node]:
    """The roots and all behind them, up to what is known, in an order fit to compute them."""
    found: set[Node] = set()
    stack = list(roots)
    while stack:
        node = stack.pop()
        if node not in found and node not in known:
            found.add(node)
            stack.extend(parents(node))
    return sorted(found, key=lambda node: node.order)


class Graph:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}
        self._picks = 0

    def input(self, dtype: Any, size: int = 0) -> Node:
        node = self._node("input", (), len(self._nodes), dtype, size)
        node.inputs = frozenset([node])
        return node

    def constant(self, value: Any) -> Node:
        """A number, or a pack of them."""
        value = np.asarray(value)
        size = value.size if value.ndim else 0
        return self._node("constant", (), value, value.dtype, size, key=value.tobytes())

    def apply(self, primitive: Any, params: dict[str, Any], dtype: Any, *args: Node) -> Node:
        """An elementwise primitive."""
        if primitive.name == "select_n":
            if args[0].kind == "constant" and not args[0].size:
                return args[1 + min(max(int(args[0].detail), 0), len(args) - 2)]  # JAX clamps it
            if len(set(args[1:])) == 1:
                return args[1]
        fixed = all(arg.kind == "constant" and arg.dtype.kind in "biu" for arg in args)
        if fixed and primitive.name in _FOLDED:
            folded = _FOLDED[primitive.name](*(arg.detail for arg in args))
            return self.constant(np.asarray(folded).astype(dtype))
        detail = (primitive, tuple(params.items()))
        return self._node("apply", args, detail, dtype, max(arg.size for arg in args))

    def op(self, name: str, *args: Node) -> Node:
        """`apply` for a primitive, by name, with its default parameters."""
        dtype = bool if name == "eq" else args[-1].dtype
        return self.apply(jaxprs.primitive(name), {}, dtype, *args)

    def convert(self, node: Node, dtype: Any) -> Node:
        if node.dtype == dtype:
            return node
        if node.kind == "constant":  # JAX would fold a scalar with NumPy, which does not saturate
            return self.constant(_convert_constant(node.detail, np.dtype(dtype)))
        params = {"new_dtype": np.dtype(dtype), "weak_type": False, "sharding": None}
        return self.apply(jaxprs.primitive("convert_element_type"), params, dtype, node)

    def pick(self, pack: Node, index: int) -> Node:
        """One number of a pack. A single number stands for a pack of equal ones."""
        if not pack.size:
            return pack
        if pack.kind == "constant":
            return self.constant(pack.detail[index])
        return self._node("pick", (pack,), index, pack.dtype, 0)

    def pack(self, numbers: Sequence[Node]) -> Node:
        """The inverse of `pick`, reusing the packs that the numbers came from."""
        if len(set(numbers)) == 1:
            return numbers[0]
        if all(number.kind == "constant" for number in numbers):
            return self.constant(np.stack([number.detail for number in numbers]))

        def run_of(place: tuple[int, Node]) -> Hashable:
            i, number = place
            return (number.args[0], number.detail - i) if number.kind == "pick" else number

        pieces = []
        for _, places in itertools.groupby(enumerate(numbers), run_of):
            first, *rest = (number for _, number in places)
            size = 1 + len(rest)
            if rest and first.kind == "pick":
                whole = first.args[0]
                part = size < whole.size
                first = (
                    self._node("part", (whole,), first.detail, first.dtype, size) if part else whole
                )
            pieces.append((first, size))
        if len(pieces) == 1:
            return pieces[0][0]
        nodes, sizes = zip(*pieces, strict=True)
        return self._node("join", nodes, sizes, numbers[0].dtype, len(numbers))

    def fold(self, name: str, pack: Node) -> Node:
        """A reduction of a pack to one number."""
        return self._node("fold", (pack,), name, pack.dtype, 0)

    def lookup(self, table: Node, index: Node) -> Node:
        """An entry of a pack that is the same for all seeds, at an index that is within it."""
        if index.kind == "constant":
            return self.pick(table, int(index.detail))
        return self._node("lookup", (table, index), None, table.dtype, 0)

    def loop(self, loop: Loop, initial: Sequence[Node]) -> list[Node]:
        """A while loop. What it reads without changing becomes an argument, computed before it."""
        carried = frozenset(loop.carried)

        def inside(node: Node) -> tuple[Node, ...]:
            return node.reads if node.inputs & carried else ()

        seen = ancestry([loop.test, *loop.updates], (), inside)
        steady = [node for node in seen if not node.inputs & carried]
        return self._results(self._node("loop", (*initial, *steady), loop, None, 0), loop.carried)

    def branch(
        self, index: Node, cases: Sequence[Sequence[Node]], like: Sequence[Node]
    ) -> list[Node]:
        """The values of one of the cases. Work that only a case needs is done only if it runs."""
        node = self._node("branch", (index,), tuple(map(tuple, cases)), None, 0)
        node.inputs = frozenset().union(*(read.inputs for read in node.reads))
        return self._results(node, like)

    def _results(self, node: Node, like: Sequence[Node]) -> list[Node]:
        return [self._node("result", (node,), i, n.dtype, n.size) for i, n in enumerate(like)]

    def _node(
        self, kind: str, args: tuple[Node, ...], detail: Any, dtype: Any, size: int, key: Any = None
    ) -> Node:
        dtype = None if dtype is None else np.dtype(dtype)
        identity = (kind, args, detail if key is None else key, dtype, size)
        if identity not in self._nodes:
            self._picks += kind == "pick"
            if len(self._nodes) - self._picks >= MAX_OPERATIONS:
                raise Unsupported(f"a round takes more than {MAX_OPERATIONS:,} scalar operations")
            if self._picks > _MAX_PICKS:
                raise Unsupported(f"the arrays of a round have over {_MAX_PICKS:,} entries in all")
            inputs = frozenset().union(*(arg.inputs for arg in args))
            self._nodes[identity] = Node(kind, args, detail, dtype, size, len(self._nodes), inputs)
        return self._nodes[identity]
