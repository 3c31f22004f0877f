"""Loads and stores. Buffers are reached by their addresses, and local memory through views.

All data moves as unsigned words. Where a driver has no narrower accesses, a byte is read with its
word, and written by two atomic operations on it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gingham.plugin import dtypes
from gingham.plugin.kernel import Value, constant
from gingham.plugin.kernel import statements as ir
from gingham_vulkan.spirv.assembler import bytes_of
from gingham_vulkan.spirv.expressions import TYPES, Expressions, whole

WORD, QUAD = 4, 16  # In bytes.
GROUP, SUBGROUP, _QUEUE = map(whole, (2, 3, 5))  # Scopes.

_UNITS = {1: "u8", 2: "u16", 4: "u32", 8: "u32x2", 16: "u32x4"}
_GLOBAL = "PhysicalStorageBuffer"
_SHARED = "NonPrivatePointer"  # Only such accesses are ordered by barriers.


class Memory:
    def __init__(self, values: Expressions, locals: Sequence[ir.Local] = ()) -> None:
        self._values, self._code, self._features = values, values.code, values.features
        self._offsets = {each.array.name: each.offset for each in locals}
        self.address_type = "u64" if "int64" in self._features else "u32x2"

    def moved(self, address: str, count: Value, size: int = 1) -> str:
        """Return the address that lies `count` times `size` bytes after another."""
        pure, values = self._code.pure, self._values
        if count.known == 0:
            return address
        if self.address_type == "u64":
            return pure("IAdd", "u64", address, values(count.cast("int64") * size))
        step = values(count * size)  # Without int64, no buffer is longer than int32 reaches.
        low, high = (pure("CompositeExtract", "u32", address, half) for half in "01")
        low = pure("IAdd", "u32", low, step)
        carry = values.cast(pure("ULessThan", "bool", low, step), "bool", "uint32")
        high = pure("IAdd", "u32", high, pure("ShiftRightArithmetic", "u32", step, whole(31)))
        return pure("CompositeConstruct", "u32x2", low, pure("IAdd", "u32", high, carry))

    def _global(self, address: ir.Address, size: int, is_rounded: bool = False) -> str:
        """Point at `size` bytes. If `is_rounded`, the address is rounded down to a whole word."""
        (array, at), pure, unit = address, self._code.pure, _UNITS[size]
        place, itemsize = self._values.names[array.name], dtypes.itemsize(array.dtype)
        # The known part comes last, where a driver can fold it into the instruction.
        known = sum(factor for term, factor in _terms(at) if term is None)
        for part in _varying(at), constant(known, at.dtype):
            place = self.moved(place, part, itemsize)
        if is_rounded:
            place = self.moved(place, -self._byte_in_word(address))
        block = "block" if array.is_written or array.is_aliased else "readonly"
        convert = "ConvertUToPtr" if self.address_type == "u64" else "Bitcast"
        pointer = pure(convert, f"pointer:{_GLOBAL}:{block}:{unit}", place)
        return pure("AccessChain", f"pointer:{_GLOBAL}:{unit}", pointer, whole(0))

    def _byte_in_word(self, address: ir.Address) -> Value:
        (array, at), values = address, self._values
        byte = (at & WORD - 1).cast("int32") * dtypes.itemsize(array.dtype)
        if array.space == "global" and array.alignment < WORD:
            start, name = values.names[array.name], f"{array.name}.low"
            narrow = ("UConvert", "u32", start)
            low = narrow if self.address_type == "u64" else ("CompositeExtract", "u32", start, "0")
            values.names[name] = self._code.pure(*low)
            byte += Value("name", "int32", name) & WORD - 1
        return byte & WORD - 1

    def _index(self, address: ir.Address, size: int) -> Value:
        """Return how many units of `size` bytes lie before an address in local memory.

        Terms that are whole units are kept apart, so that drivers see which addresses differ by a
        constant.
        """
        (array, at), itemsize = address, dtypes.itemsize(address.array.dtype)
        count, units, rest = size // itemsize, [], constant(0, "int32")
        if not count:
            return at.cast("int32") * (itemsize // size) + self._offsets[array.name] // size
        known = self._offsets[array.name] // itemsize
        for term, factor in _terms(at):
            if term is None:
                known += factor
            elif factor % count:
                rest += term * factor
            else:
                units.append(term * (factor // count))
        return sum(units, (rest + known % count) // count) + known // count

    def local(self, address: ir.Address, size: int, word: int = 0) -> str:
        """Point at `size` bytes, or at a later word. Without "views", all memory is quads."""
        type, values = f"pointer:Workgroup:{_UNITS[size]}", self._values
        index = self._index(address, size) + word
        if "views" in self._features:
            path = [f"%local_{_UNITS[size]}", whole(0), values(index)]
        elif size == QUAD:
            path = ["%local_u32x4", values(index)]
        else:
            path = ["%local_u32x4", values(index // (QUAD // WORD)), values(index % (QUAD // WORD))]
        return self._code.pure("AccessChain", type, *path)

    def _pointers(self, address: ir.Address, size: int) -> list[tuple[str, str, str]]:
        """Return the pointers that cover some bytes, each with its type and how it is accessed."""
        array, has_views = address.array, "views" in self._features
        if array.space == "global":
            is_rounded = size < WORD and "narrow" not in self._features
            size = WORD if is_rounded else size
            flags = 2 | 32 * (array.is_written or array.is_aliased)  # Aligned, and `_SHARED`.
            return [(self._global(address, size, is_rounded), _UNITS[size], f"{flags} {size}")]
        if has_views or size == QUAD:
            return [(self.local(address, size), _UNITS[size], _SHARED)]
        words = range(max(1, size // WORD))
        return [(self.local(address, WORD, word), "u32", _SHARED) for word in words]

    def load(self, names: Sequence[Value], source: ir.Address) -> None:
        code, values, dtype = self._code, self._values, names[0].dtype
        size, words = dtypes.itemsize(dtype), []
        for pointer, type, access in self._pointers(source, size * len(names)):
            loaded, count = code.get("Load", type, pointer, access), bytes_of(type) // WORD
            if count > 1:
                words += [
                    code.pure("CompositeExtract", "u32", loaded, str(n)) for n in range(count)
                ]
            elif not count:
                words.append(code.pure("UConvert", "u32", loaded))
            elif size < WORD:
                shift = values(self._byte_in_word(source) * 8)
                words.append(code.pure("ShiftRightLogical", "u32", loaded, shift))
            else:
                words.append(loaded)
        for number, name in enumerate(names):
            word = words[number]
            if size > WORD:
                word = code.pure("CompositeConstruct", "u32x2", *words[2 * number :][:2])
            if size < WORD:
                word = values.cast(word, "uint32", dtype)
            elif TYPES[dtype] != "u32":
                word = code.pure("Bitcast", TYPES[dtype], word)
            values.declare(name, word)

    def store(self, stored: Sequence[Value], target: ir.Address) -> None:
        code, dtype = self._code, stored[0].dtype
        size, words = dtypes.itemsize(dtype), list(map(self._values, stored))
        if size > WORD:
            pairs = [code.pure("Bitcast", "u32x2", each) for each in words]
            words = [code.pure("CompositeExtract", "u32", x, half) for x in pairs for half in "01"]
        elif TYPES[dtype] != "u32":
            words = [code.pure("Bitcast", "u32", each) for each in words]
        for number, (pointer, type, access) in enumerate(
            self._pointers(target, size * len(stored))
        ):
            data = words[number]
            if bytes_of(type) > WORD:
                data = code.pure("CompositeConstruct", type, *words)
            elif bytes_of(type) < WORD:
                data = code.pure("UConvert", type, data)
            elif size < WORD:
                self._merge(pointer, data, size, target)
                return
            code.do(f"Store {pointer} {data} {access}")

    def _merge(self, pointer: str, data: str, size: int, target: ir.Address) -> None:
        """Write part of a word, whose rest other threads may be writing."""
        code, ones = self._code, whole(256**size - 1)
        shift = self._values(self._byte_in_word(target) * 8)
        mask = code.pure("Not", "u32", code.pure("ShiftLeftLogical", "u32", ones, shift))
        bits = code.pure(
            "ShiftLeftLogical", "u32", code.pure("BitwiseAnd", "u32", data, ones), shift
        )
        scope = GROUP if target.array.space == "local" else _QUEUE
        code.get("AtomicAnd", "u32", pointer, scope, whole(0), mask)
        code.get("AtomicOr", "u32", pointer, scope, whole(0), bits)


def _varying(position: Value) -> Value:
    """Return a sum without its constants."""
    if position.known is not None:
        return constant(0, position.dtype)
    if position.op == "add":
        return _varying(position.operands[0]) + _varying(position.operands[1])
    if position.op == "multiply" and position.operands[1].known is not None:
        return _varying(position.operands[0]) * position.operands[1]
    return position


def _terms(position: Value, factor: int = 1) -> Iterator[tuple[Value | None, int]]:
    """Yield the int32 terms of a sum, each with its factor. A constant is a factor alone."""
    if position.known is not None:
        yield None, position.known * factor
    elif position.op == "add":
        for operand in position.operands:
            yield from _terms(operand, factor)
    elif position.op == "multiply" and position.operands[1].known is not None:
        yield from _terms(position.operands[0], factor * position.operands[1].known)
    else:
        yield position.cast("int32"), factor
