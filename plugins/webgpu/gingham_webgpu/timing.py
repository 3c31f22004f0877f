"""Time one pass, by the GPU's clock if the adapter lends it."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from gingham_webgpu.native import Handle, lib, new, owned
from gingham_webgpu.session import Session


def seconds_of(session: Session, record: Callable[[Handle], None]) -> float:
    """Run what `record` puts in a pass. Without timestamps, its submission is timed too."""
    gpu, queue = session.gpu, session.queue
    session.finish()
    if "timestamps" not in gpu.adapter.features:
        start = time.perf_counter()
        record(queue.compute_pass())
        session.finish()
        return time.perf_counter() - start
    ticks = np.empty(2, np.uint64)
    described = new("QuerySetDescriptor", type=lib.WGPUQueryType_Timestamp, count=len(ticks))
    queries = owned("QuerySet", lib.wgpuDeviceCreateQuerySet(gpu.device, described))
    usage = lib.WGPUBufferUsage_QueryResolve | lib.WGPUBufferUsage_CopySrc
    results = session.allocation(ticks.nbytes, usage)
    writes = new("PassTimestampWrites", querySet=queries, endOfPassWriteIndex=1)
    record(queue.compute_pass(new("ComputePassDescriptor", timestampWrites=writes)))
    lib.wgpuCommandEncoderResolveQuerySet(
        queue.encoder(), queries, 0, len(ticks), results.handle, 0
    )
    queue.receive(results.handle, 0, ticks.view(np.uint8))
    first, last = ticks.tolist()
    return max(last - first, 0) * lib.wgpuQueueGetTimestampPeriod(gpu.queue) / 1e9
