"""JAX's elementwise primitives as instructions for one thread.

LLVM leaves some cases undefined that XLA defines: a shift by the full width, an integer division
by zero or of the least integer by -1, and a float that no integer holds. Each gets XLA's answer.

Float32 quotients and roots use the instructions that XLA does, which are good to two units in the
last place. They and the comparisons take a subnormal number for zero, as XLA does on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from curvoco.engine.kernel.assembler import (
    Register,
    bits,
    call,
    compare,
    constant,
    op,
    ptx,
    type_name,
)
from curvoco.engine.scalar import Unsupported

type Rule = Callable[..., Register]


def apply(name: str, *args: Register, **params: Any) -> Register:
    return rule(name, args[0].dtype)(*args, **params)


def rule(name: str, dtype: np.dtype) -> Rule:
    """The function that writes a primitive whose first operand has this dtype."""
    found = _RULES.get(dtype.name if dtype.kind == "f" else dtype.kind, {}).get(name)
    if found is None:
        raise Unsupported(f"it has no instruction for {name} on {dtype}")
    return found


def check_supported(name: str, dtype: np.dtype, params: dict[str, Any]) -> None:
    """Raise `Unsupported` unless there is a rule, and it has the `accuracy` in `params`."""
    rule(name, dtype)
    accepted = [None, lax.AccuracyMode.DEFAULT]
    if dtype != np.float32 or name not in ("rsqrt", "sqrt"):  # the others call libdevice
        accepted.append(lax.AccuracyMode.HIGHEST)
    if (accuracy := params.get("accuracy")) not in accepted:
        raise Unsupported(f"it has no instruction for {name} with accuracy={accuracy}")


def select(test: Register, chosen: Register, otherwise: Register) -> Register:
    return op("arith.select", chosen.dtype, test, chosen, otherwise)


def multiply_add(a: Register, b: Register, c: Register) -> Register:
    return _intrinsic("fma")(a, b, c)


def convert(x: Register, new_dtype: Any, **_: Any) -> Register:
    old, new = x.dtype, np.dtype(new_dtype)
    if new.kind == "b":
        return apply("ne", x, x.like(0))
    if old.kind == "f" and new.kind != "f":
        sign = "s" if new.kind == "i" else "u"
        return call(f"llvm.fpto{sign}i.sat.{type_name(new)}.{type_name(old)}", new, x)
    sign = "s" if old.kind == "i" else "u"
    if new.kind == "f" and old.kind != "f":
        return op(f"arith.{sign}itofp", new, x)
    if bits(new) == bits(old):
        return Register(x.value, new)
    narrow, widen = ("truncf", "extf") if old.kind == "f" else ("trunci", f"ext{sign}i")
    return op(f"arith.{narrow if bits(new) < bits(old) else widen}", new, x)


def reinterpret(x: Register, new_dtype: Any, **_: Any) -> Register:
    return op("arith.bitcast", new_dtype, x)


def _arith(name: str) -> Rule:
    return lambda *args, **_: op(f"arith.{name}", args[0].dtype, *args)


def _intrinsic(name: str) -> Rule:
    return lambda x, *rest, **_: call(f"llvm.{name}.{type_name(x.dtype)}", x.dtype, x, *rest)


def _library(name: str) -> Rule:
    def write(x: Register, *rest: Register, **_: Any) -> Register:
        others = (convert(other, x.dtype) for other in rest)
        return call(f"__nv_{name}{'f' * (x.dtype == np.float32)}", x.dtype, x, *others)

    return write


def _comparisons(**predicates: int) -> dict[str, Rule]:
    """Each number is that of a predicate in MLIR's `arith` dialect."""
    return {name: functools.partial(compare, number) for name, number in predicates.items()}


def _select_n(which: Register, *cases: Register, **_: Any) -> Register:
    if which.dtype.kind == "b":
        return select(which, cases[-1], cases[0])
    chosen = cases[0]
    for i, case in enumerate(cases[1:], 1):
        chosen = select(apply("ge", which, which.like(i)), case, chosen)
    return chosen


def _integer_pow(x: Register, y: int, **_: Any) -> Register:
    if y < 0:
        return apply("div", x.like(1), _integer_pow(x, -y))
    if y < 2:
        return x if y else x.like(1)
    half = _integer_pow(apply("square", x), y // 2)
    return apply("mul", x, half) if y % 2 else half


def _instruction(name: str, dtype: Any = np.float32) -> Rule:
    return lambda *args, **_: ptx(f"{name}.ftz.f32", dtype, *args)


def _quotient(x: Register, y: Register, **_: Any) -> Register:
    return _instruction("rcp.approx")(y) if x.known == 1 else _instruction("div.full")(x, y)


def _round(x: Register, rounding_method: Any, **_: Any) -> Register:
    away = rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO
    return _library("round" if away else "rint")(x)


def _float_sign(x: Register, **_: Any) -> Register:
    nonzero = apply("gt", apply("abs", x), x.like(0))
    return select(nonzero, _intrinsic("copysign")(x.like(1), x), x)


def _in_total_order(name: str) -> Rule:
    """Compare floats as sorting does: -0.0 is below 0.0, and a NaN lies beyond infinity."""

    def rank(x: Register) -> Register:
        word = reinterpret(x, f"i{x.dtype.itemsize}")
        flipped = apply("xor", word, word.like(np.iinfo(word.dtype).max))
        return select(apply("lt", word, word.like(0)), flipped, word)

    return lambda x, y, **_: apply(name, rank(x), rank(y))


def _logistic(x: Register, **_: Any) -> Register:
    return apply("div", x.like(1), apply("add", x.like(1), apply("exp", apply("neg", x))))


def _shift(name: str) -> Rule:
    def write(x: Register, by: Register, **_: Any) -> Register:
        last = by.like(bits(x.dtype) - 1)
        shifted = _arith(name)(x, _intrinsic("umin")(by, last))
        if name == "shrsi":
            return shifted
        return select(_UNSIGNED["gt"](by, last), x.like(0), shifted)

    return write


def _division(name: str) -> Rule:
    def write(x: Register, y: Register, **_: Any) -> Register:
        by_zero = undefined = apply("eq", y, y.like(0))
        if x.dtype.kind == "i":
            least = apply("eq", x, x.like(np.iinfo(x.dtype).min))
            undefined = apply("or", by_zero, apply("and", least, apply("eq", y, y.like(-1))))
        answer = _arith(name)(x, select(undefined, y.like(1), y))
        return select(by_zero, x if name.startswith("rem") else x.like(-1), answer)

    return write


def _high_product(x: Register, y: Register, **_: Any) -> Register:
    if x.dtype.itemsize == 8:
        return call(f"__nv_{'u' * (x.dtype.kind == 'u')}mul64hi", x.dtype, x, y)
    wide = f"{x.dtype.kind}8"
    product = apply("mul", convert(x, wide), convert(y, wide))
    return convert(apply("shift_right_logical", product, product.like(bits(x.dtype))), x.dtype)


_LIBRARY = """
    acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh cospi erf erfc exp exp2 expm1 floor
    lgamma log log1p log2 nextafter pow rsqrt sin sinh sinpi tan tanh
"""
_ANY: dict[str, Rule] = {
    "add_any": lambda x, y, **_: apply("add", x, y),
    "bitcast_convert_type": reinterpret,
    "clamp": lambda low, x, high, **_: apply("min", apply("max", x, low), high),
    "convert_element_type": convert,
    "integer_pow": _integer_pow,
    "one_minus_square": lambda x, **_: apply(
        "mul", apply("add", x.like(1), x), apply("sub", x.like(1), x)
    ),
    "select_n": _select_n,
    "square": lambda x, **_: apply("mul", x, x),
}
_FLOAT: dict[str, Rule] = {
    **_ANY,
    **_comparisons(eq=1, gt=2, ge=3, lt=4, le=5, ne=13),
    **{name: _arith(f"{name}f") for name in ("add", "div", "mul", "neg", "sub")},
    **{name: _library(name) for name in _LIBRARY.split()},
    **{f"{name}_to": _in_total_order(name) for name in ("eq", "le", "lt")},
    "abs": _intrinsic("fabs"),
    "erf_inv": _library("erfinv"),
    "fma": multiply_add,
    "fmuladd": multiply_add,
    "is_finite": lambda x, **_: apply("lt", apply("abs", x), x.like(np.inf)),
    "logistic": _logistic,
    "max": _intrinsic("maximum"),
    "min": _intrinsic("minimum"),
    "optimization_barrier": lambda x: x,  # LLVM does not regroup floating-point arithmetic
    "rem": _library("fmod"),
    "round": _round,
    "sign": _float_sign,
    "sqrt": _intrinsic("sqrt"),
}
_SINGLE: dict[str, Rule] = {
    **_FLOAT,
    **{name: _instruction(f"setp.{name}", bool) for name in ("eq", "ge", "gt", "le", "lt")},
    "div": _quotient,
    "ne": _instruction("setp.neu", bool),
    "rsqrt": _instruction("rsqrt.approx"),
    "sqrt": _instruction("sqrt.approx"),
}
_INTEGER: dict[str, Rule] = {
    **_ANY,
    **{name: _arith(f"{name}i") for name in ("add", "and", "mul", "or", "sub", "xor")},
    "clz": lambda x, **_: _intrinsic("ctlz")(x, constant(False)),
    "mulhi": _high_product,
    "neg": lambda x, **_: apply("sub", x.like(0), x),
    "not": lambda x, **_: apply("xor", x, x.like(-1)),
    "population_count": _intrinsic("ctpop"),
    "shift_left": _shift("shli"),
    "shift_right_arithmetic": _shift("shrsi"),
    "shift_right_logical": _shift("shrui"),
}
_SIGNED: dict[str, Rule] = {
    **_INTEGER,
    **_comparisons(eq=0, ne=1, lt=2, le=3, gt=4, ge=5),
    "abs": lambda x, **_: apply("max", x, apply("neg", x)),
    "div": _division("divsi"),
    "max": _intrinsic("smax"),
    "min": _intrinsic("smin"),
    "rem": _division("remsi"),
    "sign": lambda x, **_: apply("clamp", x.like(-1), x, x.like(1)),
}
_UNSIGNED: dict[str, Rule] = {
    **_INTEGER,
    **_comparisons(eq=0, ne=1, lt=6, le=7, gt=8, ge=9),
    "div": _division("divui"),
    "max": _intrinsic("umax"),
    "min": _intrinsic("umin"),
    "rem": _division("remui"),
    "sign": lambda x, **_: apply("min", x, x.like(1)),
}
_BOOLEAN = _UNSIGNED | {"add": _arith("ori"), "max": _arith("ori"), "min": _arith("andi")}
_RULES = {"b": _BOOLEAN, "float32": _SINGLE, "float64": _FLOAT, "i": _SIGNED, "u": _UNSIGNED}
