"""The native runtime: it follows a list of commands, and shares each kernel's tasks among threads.

Only the calling thread reads commands. It gives each thread a range of a kernel's tasks, the same
range each time so that data stays in that thread's cache, and a thread that runs out takes tasks
from the far end of another's. A thread that the system has put to sleep therefore delays nobody,
unless it is in the middle of a task.
"""

from __future__ import annotations

import enum

from gingham_llvm_cpu.ir import INDEX, POINTER, Function, Module, Value
from gingham_llvm_cpu.system import YIELD, Machine

LINE = 16
"""Words that different threads write are this far apart."""

# The words of a pool. A range of tasks is one word: its end in the high half, its start in the low.
THREADS, ACTIVE, STOP, KERNEL, POINTERS, NUMBERS = range(6)
UNFINISHED = LINE
LAUNCHES = 2 * LINE  # Their count, which is all that an idle thread watches.
RANGES = 3 * LINE

_SPINS = 256  # A few microseconds: longer than most gaps between kernels.
_IDLE_YIELDS = 4000  # A few milliseconds: longer than most gaps between steps.
_FLUSH_SUBNORMALS = 0x8040  # Two bits of the MXCSR register: for results, and for operands.


class Command(enum.IntEnum):
    """A command is its kind, three arguments, a number of places, their depth, then the places.

    A place is a buffer's number, an offset, and a step for each of `depth` loop counters.
    """

    LAUNCH = 0  # A kernel's address, its numbers' address, and how many tasks.
    ENTER = 1  # Zero the counter at a depth.
    COUNT = 2  # Advance the counter at a depth, and if it is below a limit, jump.
    JUMP_IF = 3  # Jump if the first place holds a value, in so many bytes.
    JUMP = 4
    RETURN = 5  # Hand back this command's position.
    BREATHE = 6  # Count the word before the counters down, and return at 0, so signals are heard.


HEADER = 6


def _atomic_load(word: Value) -> Value:
    return word.function.emit(INDEX, 1, f"load atomic i64, {word} acquire, align 8")


def _wait(function: Function, machine: Machine, turns: Value) -> None:
    spinning = turns < _SPINS
    with function.when(spinning):
        if machine.is_x86:
            function.call("llvm.x86.sse2.pause")
    with function.when(~spinning):
        function.call(YIELD, result="int32")


def _flushing(module: Module, machine: Machine, name: str, inner: Function) -> None:
    """Export `inner` as `name`. On x86, subnormal numbers count as zero while it runs.

    Intel's processors take a hundred times as long over one, and training makes many: the momentum
    of a dead unit decays to the smallest, and stays there.
    """
    function = module.function(name, *[each.dtype for each in inner.arguments], result=inner.result)
    if machine.is_x86:
        before, during = function.allocate("i32"), function.allocate("i32")
        function.call("llvm.x86.sse.stmxcsr", before)
        during.store(before.load("int32") | _FLUSH_SUBNORMALS)
        function.call("llvm.x86.sse.ldmxcsr", during)
    result = function.call(inner, *function.arguments)
    if machine.is_x86:
        function.call("llvm.x86.sse.ldmxcsr", before)
    function.return_(result if inner.result else None)


def _help(module: Module) -> Function:
    """`help(pool, thread, scratch)` runs tasks until none is left."""
    function = module.function("help", POINTER, INDEX, POINTER)
    pool, thread, scratch = function.arguments
    threads, done = pool[THREADS], function.variable(0)
    with function.loop(0, threads) as turn:
        word, own = pool.at((thread + turn) % threads * LINE + RANGES, INDEX), turn.equals(0)
        seen = function.variable(_atomic_load(word))
        with function.repeat(lambda: (seen.get() & 0xFFFFFFFF) < (seen.get() >> 32)):
            old = seen.get()
            new = function.select(own, old + 1, old - (1 << 32))
            outcome = function.emit(INDEX, 1, f"cmpxchg {word}, {old}, {new} acq_rel acquire")
            with function.when(
                function.emit("bool", 1, f"extractvalue {{i64, i1}} {outcome.text}, 1")
            ):
                # The kernel is read only now: it cannot change while this task is unfinished.
                task = function.select(own, old & 0xFFFFFFFF, new >> 32)
                function.call(
                    pool.pointer(KERNEL),
                    pool.pointer(POINTERS),
                    pool.pointer(NUMBERS),
                    scratch,
                    task,
                )
                done.set(done.get() + 1)
            seen.set(_atomic_load(word))
    with function.when(done.get() > 0):
        function.emit(INDEX, 1, f"atomicrmw sub {pool.at(UNFINISHED, INDEX)}, {done.get()} release")
    return function


def _work(module: Module, machine: Machine, helper: Function) -> Function:
    """`work(pool, thread, scratch)` helps until the pool has been idle for a while."""
    function = module.function("serve", POINTER, INDEX, POINTER)
    pool = function.arguments[0]
    idle, seen = function.variable(0), function.variable(-1)

    def is_wanted() -> Value:
        recent = (idle.get() < _SPINS + _IDLE_YIELDS) | _atomic_load(
            pool.at(ACTIVE, INDEX)
        ).differs(0)
        return recent & _atomic_load(pool.at(STOP, INDEX)).equals(0)

    with function.repeat(is_wanted):
        launches = _atomic_load(pool.at(LAUNCHES, INDEX))
        idle.set(idle.get() + 1)
        with function.when(launches.differs(seen.get())):
            function.call(helper, *function.arguments)
            seen.set(launches)
            idle.set(0)
        _wait(function, machine, idle.get())
    return function


def _launch(module: Module, machine: Machine, helper: Function) -> Function:
    function = module.function("launch", POINTER, POINTER, POINTER, INDEX, POINTER, POINTER)
    kernel, pointers, numbers, tasks, pool, scratch = function.arguments
    threads = pool[THREADS]
    with function.when((tasks < 2) | (threads < 2)):
        with function.loop(0, tasks) as task:
            function.call(kernel, pointers, numbers, scratch, task)
        function.return_()
    pool[KERNEL], pool[POINTERS], pool[NUMBERS], pool[UNFINISHED] = kernel, pointers, numbers, tasks
    with function.loop(0, threads) as thread:
        start, end = ((tasks * each + threads - 1) // threads for each in (thread, thread + 1))
        word = pool.at(thread * LINE + RANGES, INDEX)
        function.line(f"store atomic {(end << 32) | start}, {word} release, align 8")
    # Only now, or a thread would steal the first ranges before its own had come.
    launches = pool[LAUNCHES] + 1
    function.line(f"store atomic {launches}, {pool.at(LAUNCHES, INDEX)} release, align 8")
    function.call(helper, pool, 0, scratch)
    turns = function.variable(0)
    with function.repeat(lambda: _atomic_load(pool.at(UNFINISHED, INDEX)) > 0):
        _wait(function, machine, turns.get())
        turns.set(turns.get() + 1)
    return function


def _execute(module: Module, launch: Function) -> Function:
    """`execute(commands, position, buffers, counters, pointers, pool, scratch)`.

    It stops at a command that returns, with that command's places in `pointers`.
    """
    function = module.function("follow", POINTER, INDEX, *[POINTER] * 5, result=INDEX)
    commands, start, buffers, counters, pointers, pool, scratch = function.arguments
    position = function.variable(start)
    with function.repeat(lambda: function.constant(1, "bool")):
        here = position.get()
        command = commands.at(here, INDEX)
        kind, first, second, third, count, depth = (command[index] for index in range(HEADER))
        with function.loop(0, count) as number:
            place = command.at(number * (depth + 2) + HEADER, INDEX)
            address = function.variable(buffers[place[0]] + place[1])
            with function.loop(0, depth) as level:
                address.set(address.get() + counters[level] * place[level + 2])
            pointers[number] = address.get()
        position.set(here + count * (depth + 2) + HEADER)
        with function.when(kind.equals(Command.LAUNCH)):
            function.call(
                launch, command.pointer(1), pointers, command.pointer(2), third, pool, scratch
            )
        with function.when(kind.equals(Command.ENTER)):
            counters[first] = 0
        with function.when(kind.equals(Command.COUNT)):
            counters[first] = counters[first] + 1
            position.set(function.select(counters[first] < second, third, position.get()))
        with function.when(kind.equals(Command.JUMP_IF)):
            value = function.variable(pointers.pointer(0).load("uint8").resized(INDEX))
            with function.when(second.equals(4)):
                value.set(pointers.pointer(0).load("int32").resized(INDEX))
            position.set(function.select(value.get().equals(first), third, position.get()))
        with function.when(kind.equals(Command.JUMP)):
            position.set(third)
        with function.when(kind.equals(Command.BREATHE)):
            counters[-1] = counters[-1] - 1
            with function.when(counters[-1] < 1):
                function.return_(here)
        with function.when(kind.equals(Command.RETURN)):
            function.return_(here)
    return function


def runtime_source(machine: Machine) -> str:
    module = Module()
    helper = _help(module)
    _flushing(module, machine, "work", _work(module, machine, helper))
    _flushing(module, machine, "execute", _execute(module, _launch(module, machine, helper)))
    return str(module)
