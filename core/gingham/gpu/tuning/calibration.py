"""Measure a GPU's cost model: what `gingham setup` does.

Only the device's limits are taken from its traits. No fitted number is.
"""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace

from gingham.compiler.program import walk
from gingham.core import ops
from gingham.core.ops import Graph, Node, Spec
from gingham.core.ops.control import scan
from gingham.core.ops.node import parameter
from gingham.errors import DeviceError
from gingham.gpu import tiling
from gingham.gpu.costs import CLOCK
from gingham.gpu.micro_kernels.base import Tile
from gingham.gpu.micro_kernels.multiply_add import EVERY_TILE, staged_like
from gingham.gpu.passes.launches import Looped
from gingham.gpu.runtime.driver import Driver
from gingham.gpu.runtime.replay import GpuExecutable
from gingham.gpu.tiling import Tiling
from gingham.gpu.traits import GpuTraits
from gingham.gpu.tuning import record
from gingham.gpu.tuning.bench import Bench, Candidate, Job, matrix_product
from gingham.gpu.tuning.fitting import fitted_pace
from gingham.gpu.tuning.record import Record

_BUSY_SECONDS = 2e-3  # A kernel that runs this long has filled the device.
_TILES_SHARE = 0.6  # Of the time allowed, for building and trying tiles.
_DEPTH = 512  # Deep enough that a group's start and its epilogue count for little.
_WIDEST = 4096  # Of a product: 64 MB of results, which any driver gives in one piece.
_MOST_ELEMENTS = 2**25  # Of a map: more than any GPU's cache holds.
_LAUNCHES = 64  # Enough to hide the cost of waiting for the last.
_MOST_SUMS = 128  # For each thread, in any tile.
# A larger tile exists to fetch less. If it is this much slower than a smaller, it lacks registers.
_SPILLING = 1.2
_RETRIALS = 4  # Of a tile that seems so slow. Another program may have had the GPU at the time.
_SHARING = 1.25  # Two groups on one unit take at least this much longer than one.


@dataclass
class Findings:
    record: Record = field(default_factory=Record)
    launch_seconds: float = 0
    bytes_per_second: float = 0
    flops: float = 0  # Of the best tile on a large float32 product.
    tried: int = 0
    wrong: list[Tile] = field(default_factory=list)


def calibrate(device: Driver, seconds: float) -> Generator[str, None, Findings]:
    """Yield what is being measured. Little is started once `seconds` have passed."""
    return _Calibration(device, seconds).run()


class _Calibration:
    def __init__(self, device: Driver, seconds: float) -> None:
        self._start, self._seconds = time.monotonic(), seconds
        device.synchronize()  # Opening it may change its traits.
        self._bench, self._defaults, self._found = Bench(device), device.traits, Findings()
        plain = device.traits.multiply_add
        self._traits = replace(
            device.traits,
            multiply_add=replace(plain, tiles=staged_like(plain, EVERY_TILE)),
            matrix_units=(),
            accumulators=_MOST_SUMS,
            shapes_vary=True,  # So that one kernel serves a tile at every size.
            costs=replace(device.traits.costs, most_cycles=math.inf),
        )
        self._side = 0  # Of a product that fills the device, once that is known.
        self._timings: dict[Candidate, float] = {}

    def _share_used(self) -> float:
        return (time.monotonic() - self._start) / self._seconds

    def run(self) -> Generator[str, None, Findings]:
        found = self._found
        yield "the cost of a launch"
        found.launch_seconds, turn_seconds = self._launches()
        yield "memory bandwidth"
        found.bytes_per_second = self._bandwidth()
        rates = yield from self._try_tiles()
        for _ in range(_RETRIALS):
            rates |= {each: self._rate(each) for each in rates if _spills(each, rates)}
        found.flops = 2 * max(rates.values())
        kept = [each for each in rates if not _spills(each, rates)]
        yield "how many groups run at once"
        units = self._units(max(kept, key=lambda each: (each.threads, _area(each))))
        yield "each tile on small and shallow products"
        for each in kept:
            if self._share_used() < 1:
                self._time_shapes(each, units)
        peak = found.flops / 2 / units / CLOCK
        bandwidth = found.bytes_per_second / units / CLOCK
        costs = {
            "launch_cycles": found.launch_seconds * CLOCK,
            "turn_cycles": max(0, turn_seconds - found.launch_seconds) * CLOCK,
            "partial_sums_per_cycle": bandwidth / 4,
            "streamed_products_per_cycle": peak,
        }
        shape = Record(units, self._tiles(rates, kept))
        if self._share_used() < 1:
            yield "recurrent loops"
            costs |= self._recurrences(record.applied(shape, self._defaults))
        timings = [(each, t * CLOCK) for each, t in self._timings.items() if each.tiling in kept]
        pace = fitted_pace(timings, replace(self._traits, units=units), peak, bandwidth)
        found.record = replace(shape, pace=record.bounded(pace), costs=record.bounded(costs))
        return found

    def _built(self, graph: Graph, traits: GpuTraits) -> GpuExecutable:
        (executable,) = self._bench.build([Job(graph, traits)])
        if executable is None:
            raise DeviceError(f"{self._bench.device.name} does not build a kernel that it needs.")
        return executable

    def _launches(self) -> tuple[float, float]:
        """Return the seconds of a launch that does nearly nothing, and of one in a loop."""
        traits = replace(self._traits, costs=replace(self._traits.costs, most_cycles=0))
        x, state, step = (parameter(Spec((64,), "float32")) for _ in range(3))
        last: Node = x
        for _ in range(_LAUNCHES):
            (last,) = ops.Barrier()(last * x).results()
        steps = parameter(Spec((_LAUNCHES, 64), "float32"))
        looped = scan(Graph([state, step], [state * step]), [x], [steps], [], _LAUNCHES)[0]
        graphs = Graph([x], [last]), Graph([x, steps], [looped])
        chain, loop = (self._bench.wall_seconds(self._built(each, traits)) for each in graphs)
        return chain / _LAUNCHES, loop / _LAUNCHES

    def _bandwidth(self) -> float:
        size, most = _MOST_ELEMENTS // 16, min(_MOST_ELEMENTS, self._traits.allocation_bytes // 4)
        while True:
            x = parameter(Spec((size,), "float32"))
            seconds = self._bench.kernel_seconds(self._built(Graph([x], [-x]), self._traits))
            if seconds > _BUSY_SECONDS or 4 * size > most:
                return 2 * x.spec.nbytes / seconds
            size *= 4

    def _candidate(self, tiling: Tiling, down: int, across: int, depth: int = _DEPTH) -> Candidate:
        """Return a product of so many tiles. Its last row of tiles is one row short.

        One tile across would be a kernel of its own, so there are always more.
        """
        tile = tiling.tile
        return Candidate(matrix_product(down * tile.rows - 1, across * tile.columns, depth), tiling)

    def _large(self, tiling: Tiling, side: int, depth: int = _DEPTH) -> Candidate:
        down, across = (max(2, side // extent) for extent in tiling.tile[:2])
        return self._candidate(tiling, down, across, depth)

    def _time(self, candidate: Candidate) -> float:
        """Return the least of its times so far, since a disturbance only adds to one."""
        seconds = self._bench.kernel_seconds(self._built(*candidate.job(self._traits)))
        self._timings[candidate] = min(seconds, self._timings.get(candidate, seconds))
        return self._timings[candidate]

    def _rate(self, tiling: Tiling) -> float:
        large = self._large(tiling, self._side)
        return math.prod(large.product.sizes) / self._time(large)

    def _try_tiles(self) -> Generator[str, None, dict[Tiling, float]]:
        """Return the multiply-adds a second of each tile that is right, on a large product."""
        usual = {each.tile[:-1] for each in tiling.candidates("float32", self._defaults)}
        waiting = sorted(
            tiling.candidates("float32", self._traits),
            key=lambda each: (each.tile[:-1] not in usual, -_area(each)),
        )
        rates: dict[Tiling, float] = {}
        total, count = len(waiting), 1
        while waiting and count:
            before, batch, waiting = self._share_used(), waiting[:count], waiting[count:]
            yield f"tiles, {total - len(waiting)} of {total}"
            candidates = [self._large(each, self._side) for each in batch]
            built = self._bench.build([each.job(self._traits) for each in candidates])
            for candidate, executable in zip(candidates, built, strict=True):
                self._found.tried += 1
                if executable is None or not self._bench.is_right(candidate, executable):
                    self._found.wrong.append(candidate.tiling.tile._replace(stages=2))
                    continue
                self._side = self._side or self._filling_side(candidate.tiling)
                rates[candidate.tiling] = self._rate(candidate.tiling)
            # Builds run side by side, so the batches grow for as long as there is time for them.
            each_share = (self._share_used() - before) / len(batch)
            room = int((_TILES_SHARE - self._share_used()) / each_share)
            count = max(0 if rates else 1, min(4 * count, room))
        if not rates:
            raise DeviceError(f"No tile gives the right product on {self._bench.device.name}.")
        return rates

    def _filling_side(self, tiling: Tiling) -> int:
        side = 256
        while side < _WIDEST and self._time(self._large(tiling, side)) < _BUSY_SECONDS:
            side *= 2
        return side

    def _units(self, tiling: Tiling) -> int:
        """Groups take no longer than two do, until some have to share a unit."""

        def seconds(groups: int) -> float:
            job = self._candidate(tiling, 1, groups).job(self._traits)
            return self._bench.kernel_seconds(self._built(*job))

        limit, beyond = _SHARING * seconds(2), 4
        while beyond <= record.MOST_UNITS and seconds(beyond) < limit:
            beyond *= 2
        counts = range(beyond // 2, min(beyond, record.MOST_UNITS + 1))
        return counts[bisect.bisect(counts, False, lo=1, key=lambda n: seconds(n) >= limit) - 1]

    def _time_shapes(self, tiling: Tiling, units: int) -> None:
        """These tell waiting from working, and the epilogue from the loop."""
        shallow = 2 * tiling.tile.depth
        self._time(self._large(tiling, self._side, shallow))
        self._time(self._candidate(tiling, 1, units, shallow))
        for down in (1, 2):
            self._time(self._candidate(tiling, down, units))

    def _tiles(self, rates: dict[Tiling, float], kept: Sequence[Tiling]) -> tuple[Tile, ...]:
        """Those that there was no time to try stay as the defaults have them."""
        tried = {each.tile[:-1] for each in rates} | {each[:-1] for each in self._found.wrong}
        plain = tiling.candidates("float32", replace(self._defaults, matrix_units=()))
        good = {each.tile[:-1] for each in kept} | {each.tile[:-1] for each in plain} - tried
        return tuple([tile for tile in EVERY_TILE if tile[:-1] in good])

    def _recurrences(self, traits: GpuTraits) -> dict[str, float]:
        """Each group of such a loop takes one row, and reads all the weights in every turn."""
        shapes = [(2, 32), (2, 512), (traits.units, 512), (traits.units, 768)]
        free = replace(self._traits.costs, launch_cycles=1e15, latency_cycles=0, cached_bytes=1e15)
        traits = replace(traits, costs=free)  # So that it is one launch, of as many groups.
        cycles = []
        for executable in self._bench.build([Job(_recurrence(*each), traits) for each in shapes]):
            steps = walk(executable.plan.main.steps if executable else ())
            if executable is None or Looped not in map(type, steps):
                return {}
            cycles.append(self._bench.kernel_seconds(executable) * CLOCK / _LAUNCHES)
        idle, alone, shared, wider = cycles
        smaller, larger = (4 * width**2 for _, width in shapes[-2:])
        if not idle < min(alone, shared) <= shared < wider:
            return {}
        cached = smaller - (shared - idle) * (larger - smaller) / (wider - shared)
        cached = min(max(cached, 0), smaller / 2)
        return {
            "latency_cycles": idle / 2,  # A turn makes two trips: for the state, and the weights.
            "cached_bytes": cached,
            "bytes_per_cycle": (smaller - cached) / (min(alone, shared) - idle),
            "shared_bytes_per_cycle": (smaller - cached) / (shared - idle),
        }


def _area(tiling: Tiling) -> int:
    return tiling.tile.rows * tiling.tile.columns


def _spills(tiling: Tiling, rates: dict[Tiling, float]) -> bool:
    rows, columns, slices = tiling.tile.rows, tiling.tile.columns, tiling.tile.slices
    return any(
        rate > _SPILLING * rates[tiling]
        for other, rate in rates.items()
        if other.tile.rows <= rows and other.tile.columns <= columns and other.tile.slices >= slices
    )


def _recurrence(rows: int, width: int) -> Graph:
    first, state = (parameter(Spec((rows, width), "float32")) for _ in range(2))
    weights, held = (parameter(Spec((width, width), "float32")) for _ in range(2))
    body = Graph([state, held], [ops.Tanh()(ops.Dot("mk", "kn", "mn")(state, held))])
    return Graph([first, weights], scan(body, [first], [], [weights], _LAUNCHES)[:1])
