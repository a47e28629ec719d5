"""The few MLIR operations that a thread's program is made of."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, llvm


@dataclasses.dataclass(frozen=True, slots=True)
class Register:
    """One number in one thread. MLIR's integers have no sign, so the dtype travels beside it."""

    value: Any
    dtype: np.dtype
    known: Any = None  # its value, if it is a constant

    def like(self, number: float) -> "Register":
        return constant(np.asarray(number).astype(self.dtype))


type Registers = list[Register]


def bits(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize


def type_name(dtype: np.dtype) -> str:
    return f"{'f' if dtype.kind == 'f' else 'i'}{bits(dtype)}"


def _type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return (ir.F32Type if dtype.itemsize == 4 else ir.F64Type).get()
    return ir.IntegerType.get_signless(bits(dtype))


def _create(name: str, results: Sequence[Any], args: Sequence[Register], **options: Any) -> Any:
    return ir.Operation.create(name, results, [arg.value for arg in args], **options)


def op(name: str, dtype: Any, *args: Register, **attributes: Any) -> Register:
    dtype = np.dtype(dtype)
    return Register(_create(name, [_type(dtype)], args, attributes=attributes).result, dtype)


def constant(number: Any) -> Register:
    number = np.asarray(number)
    if number.dtype.kind == "f":
        value: Any = ir.FloatAttr.get(_type(number.dtype), float(number))
    else:
        value = ir.IntegerAttr.get(_type(number.dtype), int(number.view(f"i{number.itemsize}")))
    return Register(op("arith.constant", number.dtype, value=value).value, number.dtype, number)


def compare(predicate: int, a: Register, b: Register) -> Register:
    attribute = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), predicate)
    name = "arith.cmpf" if a.dtype.kind == "f" else "arith.cmpi"
    return op(name, bool, a, b, predicate=attribute)


def call(name: str, dtype: Any, *args: Register) -> Register:
    """Call an LLVM intrinsic or a function of CUDA's libdevice, which Mosaic links in."""
    module = ir.InsertionPoint.current.block.owner.operation
    while module.parent is not None:
        module = module.parent
    if name not in ir.SymbolTable(module):
        signature = [_type(arg.dtype) for arg in args], [_type(np.dtype(dtype))]
        with ir.InsertionPoint(module.regions[0].blocks[0]):
            func.FuncOp(name, signature, visibility="private")  # type: ignore[call-arg]
    return op("func.call", dtype, *args, callee=ir.FlatSymbolRefAttr.get(name))


def ptx(instruction: str, dtype: Any, *args: Register) -> Register:
    """One instruction of NVIDIA's own, on 32-bit numbers. LLVM assumes nothing of its result."""
    dtypes = [np.dtype(dtype), *(arg.dtype for arg in args)]
    places = ", ".join(f"${i}" for i in range(len(dtypes)))
    kinds = "=" + ",".join(each.kind if each.kind in "bf" else "r" for each in dtypes)
    values = [arg.value for arg in args]
    result = llvm.inline_asm(_type(dtypes[0]), values, f"{instruction} {places};", kinds)
    return Register(result, dtypes[0])


@dataclasses.dataclass(frozen=True)
class Memory:
    """A flat array in the device's memory."""

    ref: Any
    dtype: np.dtype

    def load(self, at: Register) -> Register:
        loaded = ir.Operation.create("memref.load", [_type(self.dtype)], self._address(at))
        return Register(loaded.result, self.dtype)

    def store(self, at: Register, number: Register) -> None:
        ir.Operation.create("memref.store", [], [number.value, *self._address(at)])

    def _address(self, at: Register) -> list[Any]:
        return [self.ref, _create("arith.index_cast", [ir.IndexType.get()], [at]).result]


def branch(
    test: Register, then: Callable[[], Registers], otherwise: Callable[[], Registers]
) -> Registers:
    # The types of the results are known only once a case is written, so that comes first.
    draft = _create("scf.if", [], [test], regions=2)
    for region, case in zip(draft.regions, (then, otherwise), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            results = case()
            _create("scf.yield", [], results)
    typed = _create("scf.if", [result.value.type for result in results], [test], regions=2)
    for region, target in zip(draft.regions, typed.regions, strict=True):
        region.blocks[0].append_to(target)
    draft.erase()
    return _typed_like(typed.results, results)


def when(test: Register, action: Callable[[], object]) -> None:
    def act() -> Registers:
        action()
        return []

    branch(test, act, list)


def loop(
    test: Callable[[Registers], Register], body: Callable[[Registers], Registers], first: Registers
) -> Registers:
    types = [register.value.type for register in first]
    created = _create("scf.while", types, first, regions=2)
    before, after = (region.blocks.append(*types) for region in created.regions)
    with ir.InsertionPoint(before):
        carry = _typed_like(before.arguments, first)
        _create("scf.condition", [], [test(carry), *carry])
    with ir.InsertionPoint(after):
        _create("scf.yield", [], body(_typed_like(after.arguments, first)))
    return _typed_like(created.results, first)


def _typed_like(values: Sequence[Any], like: Registers) -> Registers:
    return [Register(value, model.dtype) for value, model in zip(values, like, strict=True)]


thread_in_block = functools.partial(call, "llvm.nvvm.read.ptx.sreg.tid.x", np.int32)
block_in_grid = functools.partial(call, "llvm.nvvm.read.ptx.sreg.ctaid.x", np.int32)
