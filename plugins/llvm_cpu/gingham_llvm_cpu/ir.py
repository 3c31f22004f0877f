"""Write LLVM text with Python's operators and `with` blocks."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gingham.plugin import DType, dtypes

POINTER = "pointer"
INDEX = "int64"
_NAMES = {"bool": "i1", "float16": "half", "float32": "float", "float64": "double", POINTER: "ptr"}
_NAMES["bfloat16"] = "bfloat"
_NAMES |= {dtype: f"i{8 * dtypes.itemsize(dtype)}" for dtype in dtypes.INTEGERS}


def type_name(dtype: DType, lanes: int = 1) -> str:
    return _NAMES[dtype] if lanes == 1 else f"<{lanes} x {_NAMES[dtype]}>"


def suffix(dtype: DType, lanes: int) -> str:
    """Return a type as the names of intrinsics spell it."""
    scalar = {"float32": "f32", "float64": "f64", POINTER: "p0"}.get(dtype, _NAMES[dtype])
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _operator(signed: str, unsigned: str = "", floating: str = "", flip: bool = False) -> Any:
    def apply(self: Value, other: Value | float) -> Value:
        left, right = self.function.alike(self, other)
        left, right = (right, left) if flip else (left, right)
        opcode = signed if self.dtype in dtypes.SIGNED else unsigned or signed
        opcode = floating if dtypes.is_float(self.dtype) else opcode
        dtype = "bool" if "cmp" in opcode else self.dtype
        return self.function.emit(dtype, left.lanes, f"{opcode} {left}, {right.text}")

    return apply


class Value:
    """A scalar or a vector. An operator spreads a scalar or a Python number over the lanes."""

    __slots__ = ("dtype", "function", "lanes", "text")

    def __init__(self, function: Function, dtype: DType, lanes: int, text: str) -> None:
        self.function, self.dtype, self.lanes, self.text = function, dtype, lanes, text

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def convert(self, opcode: str, dtype: DType) -> Value:
        target = type_name(dtype, self.lanes)
        if target == self.type:
            return Value(self.function, dtype, self.lanes, self.text)
        return self.function.emit(dtype, self.lanes, f"{opcode} {self} to {target}")

    def bits_as(self, dtype: DType) -> Value:
        return self.convert("bitcast", dtype)

    def viewed_as(self, dtype: DType) -> Value:
        """Return the same bits, in as many lanes as they fill."""
        lanes = self.lanes * dtypes.itemsize(self.dtype) // dtypes.itemsize(dtype)
        return self.function.emit(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}")

    def resized(self, dtype: DType) -> Value:
        """Convert an integer or a bool to an integer dtype, wrapping."""
        if self.dtype != "bool" and dtypes.itemsize(dtype) < dtypes.itemsize(self.dtype):
            return self.convert("trunc", dtype)
        return self.convert("sext" if self.dtype in dtypes.SIGNED else "zext", dtype)

    def opaque(self) -> Value:
        """Return the same value, hiding from LLVM's loop analysis how it was computed."""
        return self.function.emit(self.dtype, self.lanes, f"freeze {self}")

    def at(self, index: Value | int, dtype: DType = "uint8") -> Value:
        """Return this pointer moved by `index` elements of `dtype`."""
        if isinstance(index, int):
            if not index:
                return self
            index = self.function.constant(index)
        element = "i8" if dtype == "bool" else _NAMES[dtype]
        text = f"getelementptr {element}, {self}, {index}"
        return self.function.emit(POINTER, max(self.lanes, index.lanes), text)

    def load(self, dtype: DType, lanes: int = 1) -> Value:
        return self.function.emit(dtype, lanes, f"load {type_name(dtype, lanes)}, {self}, align 1")

    def store(self, value: Value) -> None:
        self.function.line(f"store {value}, {self}, align 1")

    def __getitem__(self, index: Value | int) -> Value:
        """Read from an array of int64."""
        return self.at(index, INDEX).load(INDEX)

    def __setitem__(self, index: Value | int, value: Value | int) -> None:
        self.at(index, INDEX).store(self.function.value(value))

    def pointer(self, index: Value | int) -> Value:
        """Read from an array of pointers."""
        return self.at(index, INDEX).load(POINTER)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.v{self.lanes}i1", self, result="bool")

    def lane_bits(self) -> Value:
        """Return a vector of bools as the low bits of an int64."""
        packed = self.function.emit("bool", 1, f"bitcast {self} to i{self.lanes}")
        if self.lanes == 64:
            return Value(self.function, INDEX, 1, packed.text)
        return self.function.emit(INDEX, 1, f"zext i{self.lanes} {packed.text} to i64")

    def zero_bits(self, intrinsic: str) -> Value:
        """Count the trailing ("cttz") or leading ("ctlz") zeros of an int64 that is not zero."""
        is_never_zero = self.function.constant(1, "bool")
        return self.function.call(f"llvm.{intrinsic}.i64", self, is_never_zero, result=INDEX)

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        return self.function.emit(self.dtype, 1, f"extractelement {self}, i32 {index}")

    def shuffled(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes of this vector, or from `self.lanes` on, of `other`."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        second = other or f"{self.type} poison"
        return self.function.emit(
            self.dtype, len(lanes), f"shufflevector {self}, {second}, {order}"
        )

    def folded(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes into a scalar, by halves."""
        total = self
        while half := total.lanes // 2:
            total = combine(total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
        return total

    def spread(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        vector = type_name(self.dtype, lanes)
        first = self.function.emit(
            self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0"
        )
        return first.shuffled([0] * lanes)

    def __neg__(self) -> Value:
        if dtypes.is_float(self.dtype):
            return self.function.emit(self.dtype, self.lanes, f"fneg {self}")
        return 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == "bool" else -1)

    __add__ = __radd__ = _operator("add", floating="fadd")
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __sub__, __rsub__ = (_operator("sub", floating="fsub", flip=flip) for flip in (False, True))
    __truediv__, __floordiv__ = _operator("", floating="fdiv"), _operator("sdiv", "udiv")
    __mod__ = _operator("srem", "urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", "lshr")
    __lt__, __gt__ = (_operator("icmp slt", "icmp ult", "fcmp olt", flip) for flip in (False, True))
    __le__, __ge__ = (_operator("icmp sle", "icmp ule", "fcmp ole", flip) for flip in (False, True))
    equals = _operator("icmp eq", floating="fcmp oeq")
    differs = _operator("icmp ne", floating="fcmp une")


class Variable:
    """A value that changes. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._like, self._slot = first, first.function.allocate(first.type)
        self.set(first)

    def get(self) -> Value:
        return self._slot.load(self._like.dtype, self._like.lanes)

    def set(self, value: Value | float) -> None:
        self._slot.store(self._like.function.alike(self._like, value)[1])


class Function:
    def __init__(
        self, module: Module, name: str, parameters: Sequence[DType], result: DType
    ) -> None:
        self.module, self.name, self.result = module, name, result
        self.arguments = [Value(self, dtype, 1, f"%a{i}") for i, dtype in enumerate(parameters)]
        self._slots: list[str] = []
        self._lines: list[str] = []

    def __str__(self) -> str:
        result = type_name(self.result) if self.result else "void"
        head = f"define {result} @{self.name}({', '.join(map(str, self.arguments))}) #0 {{"
        last = "unreachable" if self.result else "ret void"
        return "\n".join([head, *self._slots, *self._lines, last, "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, dtype: DType, lanes: int, text: str) -> Value:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {text}")
        return Value(self, dtype, lanes, name)

    def allocate(self, llvm_type: str) -> Value:
        self._slots.append(f"%s{len(self._slots)} = alloca {llvm_type}")
        return Value(self, POINTER, 1, f"%s{len(self._slots) - 1}")

    def constant(self, number: Any, dtype: DType = INDEX, lanes: int = 1) -> Value:
        """A number, or a list with one for each lane."""
        if isinstance(number, list) and lanes > 1:
            text = f"<{', '.join(str(self.constant(each, dtype)) for each in number)}>"
        elif isinstance(number, list):
            return self.constant(number[0], dtype)
        elif lanes > 1:
            text = f"splat ({self.constant(number, dtype)})"
        elif dtypes.is_float(dtype):
            text = "0x" + struct.pack(">d", dtypes.numpy_dtype(dtype).type(number)).hex().upper()
        else:
            half = 1 if dtype == "bool" else 2 ** (8 * dtypes.itemsize(dtype) - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Value(self, dtype, lanes, text)

    def value(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number)

    def variable(self, first: Value | int) -> Variable:
        return Variable(self.value(first))

    def alike(self, *operands: Value | float, lanes: int = 1) -> list[Value]:
        """Give operands the same lanes, and Python numbers the dtype of the others."""
        values = [each for each in operands if isinstance(each, Value)]
        lanes = max([lanes, *[value.lanes for value in values]])
        dtype = values[0].dtype if values else INDEX
        return [
            each.spread(lanes) if isinstance(each, Value) else self.constant(each, dtype, lanes)
            for each in operands
        ]

    def select(self, condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
        first, second = self.alike(chosen, otherwise, lanes=condition.lanes)
        return self.emit(first.dtype, first.lanes, f"select {condition}, {first}, {second}")

    def least(self, left: Value, right: Value | float) -> Value:
        """`right` if either is NaN."""
        return self.select(left < right, left, right)

    def greatest(self, left: Value, right: Value | float) -> Value:
        return self.select(left > right, left, right)

    def vector(self, scalars: Sequence[Value]) -> Value:
        result = scalars[0].spread(len(scalars))
        for lane, scalar in enumerate(scalars[1:], 1):
            result = self.emit(
                result.dtype, result.lanes, f"insertelement {result}, {scalar}, i32 {lane}"
            )
        return result

    def call(
        self,
        callee: Function | Value | str,
        *arguments: Value | int,
        result: DType = "",
        lanes: int = 1,
    ) -> Value:
        """Call a function of the module, a pointer, or by its name, one from outside."""
        values = [self.value(argument) for argument in arguments]
        result = callee.result if isinstance(callee, Function) else result
        returns = type_name(result, lanes) if result else "void"
        if isinstance(callee, str):
            types = ", ".join(value.type for value in values)
            self.module.declarations[callee] = f"declare {returns} @{callee}({types})"
        name = callee.text if isinstance(callee, Value) else f"@{getattr(callee, 'name', callee)}"
        text = f"call {returns} {name}({', '.join(map(str, values))})"
        if result:
            return self.emit(result, lanes, text)
        self.line(text)
        return self.constant(0)

    def intrinsic(self, name: str, *operands: Value | float) -> Value:
        values = self.alike(*operands)
        dtype, lanes = values[0].dtype, values[0].lanes
        return self.call(f"llvm.{name}.{suffix(dtype, lanes)}", *values, result=dtype, lanes=lanes)

    def fma(self, left: Value, right: Value | float, addend: Value | float) -> Value:
        return self.intrinsic("fmuladd", left, right, addend)

    def prefetch(self, pointer: Value, locality: int, to_write: bool = False) -> None:
        settings = [self.constant(number, "int32") for number in (to_write, locality, 1)]
        self.call("llvm.prefetch.p0", pointer, *settings)

    def _labels(self, *names: str) -> list[str]:
        return [f"{name}{len(self._lines)}" for name in names]

    def _enter(self, label: str) -> None:
        self._lines += [f"br label %{label}", f"{label}:"]

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        then, after = self._labels("then", "after")
        self._lines += [f"br {condition}, label %{then}, label %{after}", f"{then}:"]
        yield
        self._enter(after)

    @contextlib.contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop. Its test is written twice, so that each turn takes one branch."""
        with self.when(condition()):
            body, after = self._labels("body", "done")
            self._enter(body)
            yield
            self._lines += [f"br {condition()}, label %{body}, label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def loop(self, start: Value | int, end: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = self.variable(start)
        with self.repeat(lambda: counter.get() < end):
            index = counter.get()
            yield index
            counter.set(index + step)

    def return_(self, value: Value | int | None = None) -> None:
        (label,) = self._labels("unreached")
        self._lines += [f"ret {'void' if value is None else self.value(value)}", f"{label}:"]


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._functions: list[Function] = []

    def function(self, name: str, *parameters: DType, result: DType = "") -> Function:
        self._functions.append(Function(self, name, parameters, result))
        return self._functions[-1]

    def table(self, name: str, functions: Sequence[Function], user: Function) -> Value:
        """Return an array of the functions' addresses."""
        listed = ", ".join(f"ptr @{function.name}" for function in functions)
        self.declarations[name] = f"@{name} = private constant [{len(functions)} x ptr] [{listed}]"
        return Value(user, POINTER, 1, f"@{name}")

    def numbers(self, name: str, numbers: Sequence[int], user: Function) -> Value:
        """Return an array of int64."""
        listed = ", ".join(f"i64 {number}" for number in numbers)
        self.declarations[name] = f"@{name} = private constant [{len(numbers)} x i64] [{listed}]"
        return Value(user, POINTER, 1, f"@{name}")

    def __str__(self) -> str:
        # Without the widths, LLVM splits 512-bit vectors in two on most Intel processors.
        attributes = (
            'nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        )
        parts = [*self.declarations.values(), *map(str, self._functions)]
        return "\n".join([*parts, f"attributes #0 = {{ {attributes} }}"])


def ceil_divide(count: Any, size: Any) -> Any:
    """For Python's integers and for values alike."""
    return (count + size - 1) // size
