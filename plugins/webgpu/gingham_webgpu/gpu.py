"""An open adapter: its buffers, and its errors as exceptions."""

from __future__ import annotations

import threading
from typing import Any

from gingham.plugin import DeviceError
from gingham_webgpu.adapters import FEATURES, Adapter
from gingham_webgpu.native import Handle, ffi, lib, new, text_of

_CAUSE_CHARACTERS = 300


class Refusal(DeviceError):
    """WebGPU turned a call down. The device still works."""

    def __init__(self, name: str, log: str, is_out_of_memory: bool) -> None:
        super().__init__(
            f"WebGPU failed on {name}: {_cause(log)}. Update the GPU's driver, or choose another "
            "device with `gingham setup`."
        )
        self.log, self.is_out_of_memory = log, is_out_of_memory


def _cause(log: str) -> str:
    return " ".join(log.rpartition("Caused by:")[2].split())[:_CAUSE_CHARACTERS].rstrip(".")


class Gpu:
    """The library reports an error through a callback, in the thread whose call failed."""

    def __init__(self, name: str, adapter: Adapter) -> None:
        self.name, self.adapter = name, adapter
        self._errors: dict[int, Refusal] = {}  # By thread.
        self._loss: str | None = None
        self._callbacks = (
            ffi.callback("WGPUUncapturedErrorCallback", self._on_error),
            ffi.callback("WGPUDeviceLostCallback", self._on_loss),
        )
        self.device = self._request()
        self.queue = lib.wgpuDeviceGetQueue(self.device)

    def _request(self) -> Handle:
        answers: list[tuple[Handle, str]] = []

        def on_answer(status: int, device: Handle, message: Any, *_: Any) -> None:
            answers.append((device, text_of(message)))

        features = ffi.new("WGPUFeatureName[]", [FEATURES[each] for each in self.adapter.features])
        limits, asked = new("Limits"), self.adapter.limits
        lib.wgpuAdapterGetLimits(self.adapter.handle, limits)
        limits.maxStorageBuffersPerShaderStage = asked.bindings
        limits.maxStorageBufferBindingSize = asked.binding_bytes
        limits.maxComputeWorkgroupStorageSize = asked.local_bytes
        limits.maxComputeInvocationsPerWorkgroup = asked.threads
        limits.maxComputeWorkgroupsPerDimension = asked.groups
        spontaneous = {"mode": lib.WGPUCallbackMode_AllowSpontaneous}
        described = new(
            "DeviceDescriptor",
            requiredFeatureCount=len(features),
            requiredFeatures=features,
            requiredLimits=limits,
            uncapturedErrorCallbackInfo={"callback": self._callbacks[0]},
            deviceLostCallbackInfo={"callback": self._callbacks[1], **spontaneous},
        )
        callback = ffi.callback("WGPURequestDeviceCallback", on_answer)
        answering = new("RequestDeviceCallbackInfo", callback=callback, **spontaneous)
        lib.wgpuAdapterRequestDevice(self.adapter.handle, described, answering[0])
        device, message = answers[0]
        if not device:
            raise Refusal(self.name, message, is_out_of_memory=False)
        return device

    def _on_error(self, device: Handle, kind: int, message: Any, *_: Any) -> None:
        error = Refusal(self.name, text_of(message), kind == lib.WGPUErrorType_OutOfMemory)
        self._errors.setdefault(threading.get_ident(), error)

    def _on_loss(self, device: Handle, reason: int, message: Any, *_: Any) -> None:
        self._loss = self._loss or _cause(text_of(message))

    def check(self) -> None:
        """Raise the first error in this thread's calls since it last checked."""
        error = self._errors.pop(threading.get_ident(), None)
        if self._loss is not None:
            raise DeviceError(
                f"{self.name} was lost, and with it what its memory held ({self._loss}). A GPU is "
                "reset if it hangs, or its driver is updated. Start the program again from saved "
                "weights, or choose another device with `gingham setup`."
            )
        if error:
            raise error

    def buffer(self, size: int, usage: int, is_mapped: bool = False) -> Handle:
        """Return a new buffer, which the caller must `free`."""
        described = new("BufferDescriptor", usage=usage, size=size, mappedAtCreation=is_mapped)
        handle = lib.wgpuDeviceCreateBuffer(self.device, described)
        try:
            self.check()
        except DeviceError:
            lib.wgpuBufferRelease(handle)
            raise
        return handle


def free(buffer: Handle) -> None:
    """Give memory back once submitted work is done with it, though bind groups still name it."""
    lib.wgpuBufferDestroy(buffer)
    lib.wgpuBufferRelease(buffer)
