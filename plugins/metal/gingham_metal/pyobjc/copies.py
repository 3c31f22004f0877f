"""Copies between buffers. A kernel makes them, since on macOS a blit moves only whole words."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from gingham_metal.binding import Gpu
from gingham_metal.pyobjc import api
from gingham_metal.pyobjc.api import Handle, Launch
from gingham_metal.pyobjc.queue import MOST_SECONDS, Duration

_THREADS, _THREAD_BYTES = 64, 16
_BYTES_PER_SECOND = 1e9  # Under the slowest bus, which is Thunderbolt to an external card.
_PIECE_BYTES = int(MOST_SECONDS * _BYTES_PER_SECOND) // 2**20 * 2**20

_SOURCE = f"""\
#include <metal_stdlib>
using namespace metal;

kernel void copy_bytes(constant long* parameters, device uchar* source, device uchar* target,
    uint own [[thread_position_in_grid]]) {{
  long first = long(own) * {_THREAD_BYTES}, rest = parameters[2] - first;
  long from = parameters[0] + first, to = parameters[1] + first;
  if (rest >= {_THREAD_BYTES} && (from | to) % {_THREAD_BYTES} == 0) {{
    *(device uint4*)(target + to) = *(device uint4*)(source + from);
    return;
  }}
  for (long at = 0; at < rest && at < {_THREAD_BYTES}; at++) target[to + at] = source[from + at];
}}
"""


class Copier:
    def __init__(self, gpu: Gpu) -> None:
        [self._pipeline] = api.build(gpu, _SOURCE, ["copy_bytes"]).values()

    def launches(
        self, source: tuple[Handle, int], target: tuple[Handle, int], size: int
    ) -> Iterator[tuple[Launch, Duration]]:
        threads = min(_THREADS, self._pipeline.most_threads)
        for done in range(0, size, _PIECE_BYTES):
            piece = min(_PIECE_BYTES, size - done)
            parameters = struct.pack("=3q", source[1] + done, target[1] + done, piece)
            groups = -(-piece // (threads * _THREAD_BYTES))
            launch = Launch(self._pipeline, parameters, [source[0], target[0]], groups, threads)
            yield launch, Duration(piece / _BYTES_PER_SECOND)
