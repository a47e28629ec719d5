"""A seeded generator of random programs over the primitives that the fast engines support.

Rounding may differ between engines, and a comparison or a sort would amplify that. So float
operands are multiples of 1/4 in [-4, 4], infinities or NaN, on which arithmetic is exact. Results
of other operations, such as `exp`, are reported and compared, but are never operands.
"""

import collections
import functools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from differential import Process, choose_per_seed
from jax import lax

from curvoco.base import jaxprs

NARROW_DTYPES = ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float32"]
WIDE_DTYPES = ["int64", "uint64", "float64"]
_LENGTHS = [0, 1, 1, 2, 2, 2, 3, 3, 3, 5, 5, 6, 7]  # from 5 on, an axis is a pack
_SPECIAL_FLOATS = [np.nan, -np.nan, np.inf, -np.inf, -0.0, 0.0]
_MAX_SIZE, _MAX_DEPTH = 21, 3

Pair = collections.namedtuple("Pair", ["first", "second"])
EXACT, INEXACT, NESTED = [], [], []


def register_in(operations):
    def register(operation):
        operations.append(operation)
        return operation

    return register


class Scope:
    """Draws operands and parameters for one block of code, while JAX traces it."""

    def __init__(self, seed, dtypes, key, values, depth=0):
        self.rng, self.dtypes, self.key = random.Random(seed), dtypes, key
        self.values, self.depth = list(values), depth
        self.choose, self.draw_integer = self.rng.choice, self.rng.randint

    def draw_flag(self):
        return self.rng.random() < 0.5

    def draw_wide_float_dtype(self):
        """A float dtype other than float16, which LAPACK and `fma` do not support."""
        return self.choose([d for d in self.dtypes if d.kind == "f" and d.itemsize > 2])

    def draw_dtype(self, kinds="biuf"):
        """Each kind is equally likely, but for floats, which are twice as likely."""
        kind = self.choose(kinds.replace("f", "ff"))
        return self.choose([dtype for dtype in self.dtypes if dtype.kind == kind])

    def draw_shape(self, min_rank=0, min_length=0):
        while True:
            rank = self.choose([rank for rank in (0, 1, 1, 1, 2, 2, 3) if rank >= min_rank])
            shape = tuple(max(self.choose(_LENGTHS), min_length) for _ in range(rank))
            if math.prod(max(length, 1) for length in shape) <= _MAX_SIZE:
                return shape

    def draw_axes(self, rank):
        return tuple(sorted(self.rng.sample(range(rank), self.draw_integer(0, rank))))

    def draw_permutation(self, rank):
        return self.rng.sample(range(rank), rank)

    def draw_constant(self, shape, dtype):
        special_rate = self.choose([0, 0.1, 0.4])

        def draw_entry():
            is_special = self.rng.random() < special_rate
            if dtype.kind == "f":
                regular = self.choose([self.draw_integer(-16, 16) / 4, self.draw_integer(0, 2)])
                return self.choose(_SPECIAL_FLOATS) if is_special else regular
            if dtype.kind == "b":
                return self.draw_flag()
            limits = np.iinfo(dtype)
            extremes = [limits.min, limits.max, limits.bits, self.draw_integer(0, limits.max)]
            regular = self.draw_integer(max(limits.min, -3), 7)
            return self.choose(extremes) if is_special else regular

        return np.array([draw_entry() for _ in range(math.prod(shape))], dtype).reshape(shape)

    def draw_operand(self, shape=None, dtype=None):
        """An earlier value, a constant, or an array that depends on the seed."""
        shape = self.draw_shape() if shape is None else tuple(shape)
        dtype = self.draw_dtype() if dtype is None else np.dtype(dtype)
        source, candidates = self.rng.random(), [value for value in self.values if value.size]
        if source < 0.45 and candidates:
            return coerce_value(self.choose(candidates + candidates[-3:] * 3), shape, dtype)
        if source < 0.65:
            return jnp.asarray(self.draw_constant(shape, dtype))
        return choose_per_seed(self.key, [self.draw_constant(shape, dtype) for _ in range(3)])

    def draw_operands(self, count, kinds="biuf", shape=None):
        shape, dtype = self.draw_shape() if shape is None else shape, self.draw_dtype(kinds)
        return [self.draw_operand(shape, dtype) for _ in range(count)]

    def draw_array(self, kinds="biuf", **shape_limits):
        return self.draw_operand(self.draw_shape(**shape_limits), self.draw_dtype(kinds))

    def draw_array_and_axis(self, kinds="biuf", min_length=0):
        array = self.draw_array(kinds, min_rank=1, min_length=min_length)
        return array, self.rng.randrange(array.ndim)

    def draw_indices(self, shape=()):
        return self.draw_operand(shape, self.draw_dtype("iiu"))

    def draw_trip_count(self):
        """A float from -1 to 2. A loop that counts it down to 0 never ends if it is -1."""
        return (self.draw_operand((), np.int32) & 3).astype(np.float32) - 1

    def run_operation(self, operation):
        results = [jaxprs.words(jnp.asarray(x)) for x in jax.tree.leaves(operation(self))]
        if operation not in INEXACT:
            self.values += results
        return results

    def make_block(self, templates):
        """A function of any arrays, with a random body, that returns arrays like `templates`."""
        seed, outer_values = self.rng.getrandbits(32), list(self.values)

        def run_block(*args):
            values = [*outer_values, *map(jnp.asarray, jax.tree.leaves(args))]
            scope = Scope(seed, self.dtypes, self.key, values, self.depth + 1)
            results = []
            for template in templates:
                is_nested = scope.depth < _MAX_DEPTH and scope.rng.random() < 0.4
                outputs = scope.run_operation(scope.choose(NESTED if is_nested else EXACT))
                own = scope.choose([x for x in outputs if x.size] or [scope.draw_operand(())])
                results.append(coerce_value(own, template.shape, template.dtype))
            return results

        return run_block

    def draw_carry(self):
        return [self.draw_operand() for _ in range(self.choose([0, 1, 1, 1, 2]))]


def coerce_value(value, shape, dtype):
    """`value` repeated or truncated to `shape`, converted, and for floats made exact again."""
    if value.shape != shape:
        size = math.prod(shape)
        value = jnp.tile(value.ravel(), -(-size // value.size))[:size].reshape(shape)
    value = lax.convert_element_type(value, dtype)
    if dtype.kind != "f":
        return value
    rounded = jnp.where(jnp.isinf(value), value, jnp.round(4 * jnp.clip(value, -4, 4)) / 4)
    # The sign of a computed zero or NaN is not specified, and `top_k` and `bitcast` would show it.
    return jnp.where(rounded == 0, 0, jnp.where(rounded != rounded, np.nan, rounded))


def _register_elementwise(operations, kinds, operand_count, names):
    """One operation for every five of the functions in `names` that this release of JAX has."""
    available = [name for name in names.split() if hasattr(lax, name)]

    def apply_elementwise(scope):
        operands = scope.draw_operands(operand_count, kinds)
        if operand_count > 1 and scope.rng.random() < 0.3:
            operands[-1] = scope.draw_operand((), operands[0].dtype)
        return getattr(lax, scope.choose(available))(*operands)

    apply_elementwise.__name__ += f"_{available[0]}"
    operations.extend([apply_elementwise] * -(-len(available) // 5))


_register_elementwise(EXACT, "biuf", 2, "eq ge gt le lt max min ne")
_register_elementwise(EXACT, "iuf", 2, "add mul rem sub")
_register_elementwise(EXACT, "iuf", 1, "neg sign square")
_register_elementwise(EXACT, "iuf", 3, "clamp")
_register_elementwise(EXACT, "if", 1, "abs one_minus_square")
_register_elementwise(EXACT, "f", 1, "ceil floor is_finite round")
_register_elementwise(EXACT, "biu", 2, "bitwise_and bitwise_or bitwise_xor")
_register_elementwise(EXACT, "iu", 1, "bitwise_not clz population_count")
_register_elementwise(
    EXACT, "iu", 2, "div mulhi rem shift_left shift_right_arithmetic shift_right_logical"
)
_register_elementwise(INEXACT, "f", 2, "atan2 div nextafter pow")
_register_elementwise(
    INEXACT,
    "f",
    1,
    """acos acosh asin asinh atan atanh cbrt cos cosh cospi erf erf_inv erfc exp exp2 expm1 lgamma
    log log1p log2 logistic rsqrt sin sinh sinpi sqrt tan tanh""",
)


@register_in(INEXACT)
def raise_to_power(scope):
    x = scope.draw_array("iuf")
    return lax.integer_pow(x, scope.draw_integer(-3 if x.dtype.kind == "f" else 0, 4))


@register_in(INEXACT)
def evaluate_polynomial(scope):
    x = scope.draw_array("f")
    return jnp.polyval(scope.draw_operand([scope.draw_integer(0, 3)], x.dtype), x)


@register_in(EXACT)
def multiply_and_add(scope):
    shape, dtype = scope.draw_shape(), scope.draw_wide_float_dtype()
    function = getattr(lax, scope.choose(["fma", "fmuladd"]), lambda a, b, c: a * b + c)  # JAX 0.12
    return function(*(scope.draw_operand(shape, dtype) for _ in range(3)))


@register_in(EXACT)
def convert_dtype(scope):
    x = scope.draw_array()
    same_width = [d for d in scope.dtypes if d.itemsize == x.dtype.itemsize and d.kind in "iu"]
    if x.dtype.kind == "b" or scope.draw_flag():
        return lax.convert_element_type(x, scope.draw_dtype())
    return lax.bitcast_convert_type(x, scope.choose(same_width))


@register_in(EXACT)
def multiply_with_out_dtype(scope):
    kind = scope.choose("iuf")
    return lax.mul(*scope.draw_operands(2, kind), out_dtype=scope.draw_dtype(kind))


@register_in(EXACT)
def select_case(scope):
    cases = scope.draw_operands(scope.draw_integer(1, 4))
    dtype = scope.draw_dtype("bbiu" if len(cases) <= 2 else "iu")
    return lax.select_n(scope.draw_operand(scope.choose([(), cases[0].shape]), dtype), *cases)


@register_in(EXACT)
def rearrange_axes(scope):
    x = scope.draw_array()
    order, axes = scope.draw_permutation(x.ndim), scope.draw_axes(x.ndim)
    return scope.choose(
        [
            lambda: lax.transpose(x, order),
            lambda: lax.reshape(x, x.shape[::-1], order),
            lambda: lax.rev(x, axes),
            lambda: lax.squeeze(x, [axis for axis in axes if x.shape[axis] == 1]),
            lambda: lax.broadcast(x, [scope.choose([0, 2, 5])]),
            lambda: jnp.tile(x, scope.draw_integer(0, 2)),
            lambda: jax.device_put(lax.optimization_barrier(lax.stop_gradient(x))),
        ]
    )()


@register_in(EXACT)
def slice_and_join(scope):
    x, axis = scope.draw_array_and_axis()
    start, stop = sorted(scope.draw_integer(0, x.shape[axis]) for _ in range(2))
    part = lax.slice_in_dim(x, start, stop, scope.choose([1, 1, 2]), axis)
    other = scope.draw_operand(x.shape, x.dtype)
    return scope.choose(
        [
            lambda: lax.concatenate([part, other, part], axis),
            lambda: jnp.split(x, [start, stop], axis),
            lambda: jnp.stack([x, other], axis),
            lambda: jnp.unstack(x, axis=axis),
            lambda: jnp.roll(x, start, axis),
        ]
    )()


@register_in(EXACT)
def pad_array(scope):
    x = scope.draw_array()
    config = [
        (scope.draw_integer(-min(n, 1), 1), scope.draw_integer(0, 1), scope.choose([0, 0, 1]))
        for n in x.shape
    ]
    return lax.pad(x, scope.draw_operand((), x.dtype), config)


@register_in(EXACT)
def reduce_axes(scope):
    names = {"sum": "iuf", "prod": "iu", "max": "biuf", "min": "biuf"}
    name, kinds = scope.choose([*names.items(), ("and", "biu"), ("or", "biu"), ("xor", "biu")])
    x = scope.draw_array(kinds)
    axes = scope.draw_axes(x.ndim)
    if name in ("max", "min"):
        return getattr(jnp, name)(x, axes, initial=scope.draw_operand((), x.dtype))
    return getattr(lax, f"reduce_{name}")(x, axes)


@register_in(EXACT)
def accumulate_along_axis(scope):
    function, kinds = scope.choose(
        [(lax.cumsum, "iuf"), (lax.cummax, "iuf"), (lax.cummin, "iuf"), (lax.cumprod, "iu")]
    )
    return function(*scope.draw_array_and_axis(kinds), reverse=scope.draw_flag())


@register_in(INEXACT)
def reduce_inexactly(scope):
    x, axis = scope.draw_array_and_axis("f")
    return scope.choose([jnp.prod, lax.cumprod, lax.cumlogsumexp])(x, axis)


@register_in(EXACT)
def find_extreme_index(scope):
    x, axis = scope.draw_array_and_axis(min_length=1)
    return scope.choose([lax.argmax, lax.argmin])(x, axis, scope.draw_dtype("iu"))


@register_in(EXACT)
def sort_records(scope):
    x, axis = scope.draw_array_and_axis()
    operands = [x, *(scope.draw_operand(x.shape) for _ in range(scope.draw_integer(0, 1)))]
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    return lax.sort([*operands, positions], axis, num_keys=scope.draw_integer(1, len(operands)))


@register_in(EXACT)
def select_top_k(scope):
    x, axis = scope.draw_array_and_axis()
    return lax.top_k(x, scope.draw_integer(0, x.shape[axis]), axis=axis)


@register_in(EXACT)
def contract_arrays(scope):
    batch, rows, terms, columns = scope.choose([1, 1, 2]), *scope.rng.choices(_LENGTHS[:-2], k=3)
    dtype = scope.draw_dtype()
    a, b = (scope.draw_operand((batch, n, terms), dtype) for n in (rows, columns))
    wider = [d for d in scope.dtypes if d.kind == dtype.kind and d.itemsize >= dtype.itemsize]
    dimensions = ((2,), (2,)), ((0,), (0,))
    return lax.dot_general(a, b, dimensions, preferred_element_type=scope.choose([None, *wider]))


def _draw_index_expression(scope, x):
    shape = scope.choose([(), (), (0,), (2,), (5,)])
    parts = [slice(None), slice(1, None), None, None]
    return tuple(scope.choose(parts) or scope.draw_indices(shape) for _ in x.shape)


@register_in(EXACT)
def gather_entries(scope):
    x = scope.draw_array(min_rank=1, min_length=1)
    return x.at[_draw_index_expression(scope, x)].get(mode=scope.choose([None, "clip", "fill"]))


@register_in(EXACT)
def gather_shared_entries(scope):
    table = scope.values[0]  # an argument of the program, which the graph reads by lookups
    return table.at[_draw_index_expression(scope, table)].get(mode=scope.choose(["clip", "fill"]))


@register_in(EXACT)
def scatter_entries(scope):
    methods = {"set": "biuf", "add": "iuf", "subtract": "iuf", "multiply": "iu", "min": "biuf"}
    method, kinds = scope.choose([*methods.items(), ("max", "biuf")])
    x = scope.draw_array(kinds, min_rank=1, min_length=1)
    index = _draw_index_expression(scope, x)
    updates = scope.draw_operand(jax.eval_shape(lambda: x[index]).shape, x.dtype)
    return getattr(x.at[index], method)(updates, mode=scope.choose([None, "clip", "drop"]))


@register_in(EXACT)
def access_dynamic_window(scope):
    x, dtype = scope.draw_array(), scope.draw_dtype("iiu")
    starts = [scope.draw_operand((), dtype) for _ in x.shape]
    sizes = [scope.draw_integer(length // 2, length) for length in x.shape]
    if scope.draw_flag():
        return lax.dynamic_slice(x, starts, sizes)
    return lax.dynamic_update_slice(x, scope.draw_operand(sizes, x.dtype), starts)


@register_in(EXACT)
def derive_keys(scope):
    keys = jax.random.wrap_key_data(scope.draw_operand((3, 2), np.uint32))
    index = scope.draw_indices()
    return scope.choose(
        [
            lambda: keys.at[jnp.stack([index, index + 1])].get(mode="fill"),
            lambda: keys.at[index].set(scope.key),
            lambda: jnp.where(scope.draw_operand((3,), bool), keys, keys[::-1]),
            lambda: jax.random.fold_in(keys[index], index),
            lambda: jax.random.key(index),
            lambda: jax.random.split(keys[0], scope.choose([0, 1, 2])),
            lambda: jax.random.bits(keys[0], scope.choose([(), (0,), (5,)]), scope.draw_dtype("u")),
        ]
    )()


@register_in(INEXACT)
def factor_matrix(scope):
    """A diagonally dominant matrix. Only without pivoting does LAPACK specify the effect of NaN."""
    size = scope.choose([0, 1, 2, 3, 5])
    dtype = scope.draw_wide_float_dtype()
    entries, right_side = (scope.draw_operand((size, n), dtype) for n in (size, size))
    diagonal = np.diag(np.arange(size, dtype=dtype) + 3)
    matrix = jnp.where(jnp.isinf(entries), 0, entries) / 8 + diagonal
    permuted = jnp.nan_to_num(matrix[::-1], nan=0.25) + diagonal[::-1]
    options = ["left_side", "lower", "transpose_a", "unit_diagonal"]
    flags = {name: scope.draw_flag() for name in options}
    return scope.choose(
        [
            lambda: lax.linalg.cholesky(matrix * scope.choose([1, 1, -1])),
            lambda: lax.linalg.lu(permuted[:, : scope.draw_integer(0, size)]),
            lambda: lax.linalg.triangular_solve(matrix, right_side, **flags),
            lambda: jnp.linalg.solve(permuted, right_side[:, :1]),
        ]
    )()


@register_in(NESTED)
def switch_branches(scope):
    carry = scope.draw_carry()
    branches = [scope.make_block(carry) for _ in range(scope.draw_integer(2, 3))]
    return lax.switch(scope.draw_operand((), np.int32), branches, carry)


def _count_down(block, count, carry):
    def run_iteration(state):
        return state[0] - 1, block(state)

    return lax.while_loop(lambda state: state[0] != 0, run_iteration, (count, carry))[1]


@register_in(NESTED)
def guard_loop_by_cond(scope):
    count, carry = scope.draw_trip_count(), scope.draw_carry()
    run_loop = functools.partial(_count_down, scope.make_block(carry))
    return lax.cond(count >= 0, run_loop, scope.make_block(carry), count, carry)


@register_in(NESTED)
def guard_loop_by_outer_loop(scope):
    count, carry = scope.draw_trip_count(), scope.draw_carry()
    block = scope.make_block(carry)

    def run_iteration(state):
        return state[0] - 1, _count_down(block, *state)

    return lax.while_loop(lambda state: state[0] >= 0, run_iteration, (count, carry))[1]


@register_in(NESTED)
def scan_rows(scope):
    length, carry, template = scope.choose([0, 1, 2, 3]), scope.draw_carry(), scope.draw_operand(())
    block, stacks_outputs = scope.make_block([template, *carry]), scope.draw_flag()

    def run_iteration(carry, row):
        output, *carry = block(carry, row)
        return carry, output if stacks_outputs else None

    rows = scope.draw_operand((length, 2))
    return lax.scan(run_iteration, carry, rows, reverse=scope.draw_flag())


@register_in(NESTED)
def map_loop_over_batch(scope):
    """The program's own `vmap` runs every branch, as in plain JAX, so the body has no loop."""
    counts = (scope.draw_operand([scope.choose([0, 2, 5])], np.int32) & 3).astype(np.float32)
    x = scope.draw_operand(counts.shape, scope.draw_dtype("iu"))
    return jax.vmap(functools.partial(_count_down, lambda state: 3 * state[1] + 1))(counts, x)


@register_in(NESTED)
def call_function(scope):
    carry = scope.draw_carry()
    return scope.choose([jax.jit, jax.checkpoint])(scope.make_block(carry))(carry)


def _draw_state_tree(scope, depth=0):
    """A pytree of functions that make its leaves from a key, some of them Python scalars."""
    if depth < 2 and (not depth or scope.rng.random() < 0.3):
        first, second = (_draw_state_tree(scope, depth + 1) for _ in range(2))
        containers = [(first, second), [first, None, second, ()], {"a": first, "b": second}]
        return scope.choose([*containers, Pair(first, second)])
    shape, dtype = scope.draw_shape(), scope.draw_dtype()
    candidates = [scope.draw_constant(shape, dtype) for _ in range(3)]
    scalar = scope.choose([False, True, 0, 3, 0.5, np.float32(2), np.int8(-1)])
    per_seed = functools.partial(choose_per_seed, candidates=candidates)
    return scope.choose([lambda key: scalar, lambda key: candidates[0], per_seed, per_seed])


def generate_process(seed, dtype_names, operation_count):
    """A process whose state holds a random pytree, and the results of a round's operations."""
    dtypes = list(map(np.dtype, dtype_names))
    setup = Scope(f"setup {seed}", dtypes, None, [])
    leaf_makers, float_dtype = _draw_state_tree(setup), jax.dtypes.canonicalize_dtype(float)
    shared = tuple(setup.draw_constant(shape, float_dtype) for shape in [(6, 2), ()])

    def run_round(key, tree, shared, t):
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        scope, outputs = Scope(seed, dtypes, key, [*shared, t, *leaves]), {}
        for i in range(operation_count):
            operation = scope.choose(scope.choose([EXACT] * 7 + [INEXACT] * 2 + [NESTED]))
            outputs[f"{i} {operation.__name__}"] = scope.run_operation(operation)
        updated = [x if scope.draw_flag() else scope.draw_operand(x.shape, x.dtype) for x in leaves]
        return key, structure.unflatten(updated), outputs

    def initialize(key):
        tree = jax.tree.map(lambda make_leaf: make_leaf(key), leaf_makers)
        types = jax.eval_shape(run_round, key, tree, shared, np.int32(1))[2]
        return key, tree, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)

    return Process(initialize, lambda state, *args: run_round(*state[:2], *args), shared=shared)
