"""A stand-in for a GPU, which runs a kernel's own MLIR in NumPy, all threads in lockstep.

It raises where a card would compute nonsense: on an undefined shift or division, an address
outside its array, or a shuffle that only a part of a warp has reached.
"""

import functools
import operator
import threading

import numpy as np
import scipy.special
from jax.experimental.buffer_callback import buffer_callback
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, func

TYPES = {"i1": "?", "index": "i8", "f32": "f4", "f64": "f8"}
TYPES |= {f"i{8 * size}": f"u{size}" for size in (1, 2, 4, 8)}


def signed(x):
    return x.view(f"i{x.itemsize}") if x.dtype.kind == "u" else x


def on_signed(function):
    return lambda *args: function(*map(signed, args))


def shift(function):
    def checked(x, by):
        assert (by.view(f"u{by.itemsize}") < 8 * x.itemsize).all(), "undefined shift"
        return function(x, by)

    return checked


def remainder(x, y):
    assert (y != 0).all(), "division by zero"
    assert x.dtype.kind == "u" or not ((x == np.iinfo(x.dtype).min) & (y == -1)).any()
    return np.fmod(x, y)


def quotient(x, y):
    return (x - remainder(x, y)) // y


def saturated(x, dtype):
    ends = np.iinfo(dtype)
    return np.clip(np.nan_to_num(x.astype(np.longdouble)), ends.min, ends.max).astype(dtype)


def high_product(x, y):
    return np.array(
        [int(a) * int(b) >> 64 for a, b in zip(*np.broadcast_arrays(x, y), strict=True)]
    )


SAME = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
ARITH = {name + kind: function for name, function in SAME.items() for kind in "if"} | {
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": operator.xor,
    "negf": np.negative,
    "divf": np.divide,
    "divui": quotient,
    "divsi": on_signed(quotient),
    "remui": remainder,
    "remsi": on_signed(remainder),
    "shli": shift(operator.lshift),
    "shrui": shift(operator.rshift),
    "shrsi": on_signed(shift(operator.rshift)),
    "select": np.where,
    **dict.fromkeys(["extf", "extui", "truncf", "trunci", "uitofp"], np.asarray),
    **dict.fromkeys(["extsi", "index_cast", "sitofp"], signed),
}
ORDER = {
    "eq": operator.eq,
    "ne": operator.ne,
    "une": operator.ne,
    "neu": operator.ne,
    "oeq": operator.eq,
}
for name in "lt", "le", "gt", "ge":
    plain = getattr(operator, name)
    ORDER |= {name: plain, f"u{name}": plain, f"o{name}": plain, f"s{name}": on_signed(plain)}
CALLS = {
    "cospi": lambda x: scipy.special.cosdg(180 * np.fmod(x.astype(np.float64), 2)),
    "ctlz": lambda x, _: np.array([8 * x.itemsize - int(n).bit_length() for n in x]),
    "ctpop": np.bitwise_count,
    "fma": lambda a, b, c: a.astype(np.longdouble) * b + c,
    "lgamma": scipy.special.gammaln,
    "mul64hi": on_signed(high_product),
    "umul64hi": high_product,
    "round": lambda x: np.copysign(np.floor(np.abs(x.astype(np.longdouble)) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sinpi": lambda x: scipy.special.sindg(180 * np.fmod(x.astype(np.float64), 2)),
    "smax": on_signed(np.maximum),
    "smin": on_signed(np.minimum),
    "umax": np.maximum,
    "umin": np.minimum,
}
PTX = {"mov": np.asarray, "div": np.divide, "rcp": np.reciprocal, "sqrt": np.sqrt}
PTX["rsqrt"] = CALLS["rsqrt"]


def called(name, dtype):
    if name.startswith("__nv_"):
        short = name[5 : -1 if dtype == np.float32 else None]
    else:
        short = name.replace("nvvm.", "").split(".")[1]
    if short.startswith("fpto"):
        return functools.partial(saturated, dtype=f"{short[4].replace('s', 'i')}{dtype.itemsize}")
    return CALLS.get(short) or getattr(np, short, None) or getattr(scipy.special, short)


class Device:
    """Translates a function's body once, to steps on a list of values with one entry a thread."""

    def __init__(self, entry, blocks, block_size):
        self.slots, self.threads = {}, np.arange(blocks * block_size)
        self.places = divmod(self.threads.astype(np.uint32), np.uint32(block_size))
        self.lock = threading.Lock()
        self.body = self.block(entry)

    def __call__(self, *arrays):
        with self.lock, np.errstate(all="ignore"):
            self.seated = np.zeros(len(self.threads), bool)
            self.body([None] * len(self.slots), np.ones(len(self.threads), bool), arrays)

    def indices(self, values):
        return [self.slots.setdefault(value, len(self.slots)) for value in values]

    def block(self, block):
        parameters = self.indices(block.arguments)
        *operations, last = (op.operation for op in block.operations)
        steps = [
            (self.indices(op.operands), self.step(op), self.indices(op.results))
            for op in operations
        ]
        returned = self.indices(last.operands)

        def run(values, active, args):
            for at, value in zip(parameters, args, strict=True):
                values[at] = value
            for reads, step, writes in steps:
                results = step(values, active, *[values[at] for at in reads])
                for at, value in zip(writes, results, strict=True):
                    values[at] = value
            return [values[at] for at in returned]

        return run

    def step(self, op):
        blocks = [self.block(region.blocks[0]) for region in op.regions]
        if op.name.startswith(("scf", "memref")):
            return functools.partial(getattr(self, op.name.replace(".", "_")), *blocks)
        dtype, name = np.dtype(TYPES[str(op.result.type)]), op.name.partition(".")[2]
        if name == "constant":
            value = np.array([op.attributes["value"].value]).astype(dtype)
            return lambda *_: [value]
        if name == "bitcast":
            return lambda values, active, x: [x.view(dtype)]
        if name == "call":
            callee = op.attributes["callee"].value
            if "sreg" in callee:
                return lambda *_: [self.places[".tid" in callee]]
            if "shfl" in callee:
                return self.shuffle
            if "vote" in callee:
                return self.vote
            function = called(callee, dtype)
        elif name == "inline_asm":
            first, second, *_ = op.attributes["asm_string"].value.split(".")
            function = ORDER[second] if first == "setp" else PTX[first]
        elif name.startswith("cmp"):
            predicates = arith.CmpFPredicate if name == "cmpf" else arith.CmpIPredicate
            function = ORDER[str(predicates(op.attributes["predicate"].value))]
        else:
            function = ARITH[name]
        return lambda values, active, *args: [function(*args).astype(dtype, copy=False)]

    def scf_if(self, then, otherwise, values, active, test):
        sides = [(then, active & test), (otherwise, active & ~test)]
        results = [side(values, taking, []) for side, taking in sides if taking.any()]
        return [np.where(test, a, b) for a, b in zip(results[0], results[-1], strict=True)]

    def scf_while(self, before, after, values, active, *carry):
        while True:
            going, *passed = before(values, active, carry)
            if not (active := active & going).any():
                return carry
            updated = after(values, active, passed)
            carry = [np.where(active, new, old) for new, old in zip(updated, carry, strict=True)]

    def addresses(self, array, at, active):
        at = np.where(active, at, 0)
        assert ((at >= 0) & (at < len(array))).all(), "address out of bounds"
        return at

    def memref_load(self, values, active, array, at):
        return [array[self.addresses(array, at, active)]]

    def memref_store(self, values, active, value, array, at):
        at = self.addresses(array, at, active)
        array[at[active]] = np.broadcast_to(value, active.shape)[active]
        return []

    def shuffle(self, values, active, members, value, source, clamp):
        self.check_in_step(active)
        return [np.broadcast_to(value, active.shape)[self.threads // 32 * 32 + source % 32]]

    def vote(self, values, active, members, test):
        self.check_in_step(active)
        return [np.repeat((test & active).reshape(-1, 32).any(axis=1), 32)]

    def check_in_step(self, active):
        self.seated |= active  # a warp may be short of threads, which then never come this far
        here, seated = active.reshape(-1, 32), self.seated.reshape(-1, 32)
        assert (here == seated)[here.any(axis=1)].all(), "a warp is not in step"


def as_gpu_kernel(body, grid, block, in_shape, out_shape, smem, **options):
    """What Mosaic's function of this name does, with the simulation for a card."""
    names = {np.dtype(code): name for name, code in TYPES.items() if name != "index"}

    def storage(dtype):
        return np.dtype(f"u{dtype.itemsize}" if dtype.kind == "i" else dtype)

    types = [f"memref<{t.size}x{names[storage(t.dtype)]}>" for t in (*in_shape, *out_shape)]
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        entry = func.FuncOp("kernel", (list(map(ir.Type.parse, types)), [])).add_entry_block()
    with ir.InsertionPoint(entry):
        body(None, *entry.arguments, smem)
        func.ReturnOp([])
    module.operation.verify()
    device = Device(entry, grid[0], block[0])

    def launch(context, outputs, *inputs):
        outputs = [np.asarray(buffer) for buffer in outputs]
        for array in outputs:  # a card's memory starts as rubbish too
            array.view(np.uint8)[:] = 1 if array.dtype == bool else 0x7F
        device(*(x.view(storage(x.dtype)) for x in (*map(np.asarray, inputs), *outputs)))

    return buffer_callback(launch, out_shape)
