"""The CPU device of a Mac, and which products it gives away."""

from __future__ import annotations

import ctypes
import json
import os
import platform

from gingham.plugin import DeviceError, Node
from gingham.plugin.support import cached, cached_property
from gingham_llvm_cpu import system
from gingham_llvm_cpu.accelerate import trial
from gingham_llvm_cpu.accelerate.kernel import BlasContract, matrices_of
from gingham_llvm_cpu.accelerate.trial import SIDE, THICKNESSES, Findings
from gingham_llvm_cpu.device import CpuDevice
from gingham_llvm_cpu.units import unit_for


class AcceleratedDevice(CpuDevice):
    library = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
    function = "cblas_sgemm"

    @classmethod
    def for_host(cls) -> CpuDevice:
        setting = os.environ.get("GINGHAM_ACCELERATE", "").strip()
        if setting not in ("", "0", "1"):
            raise DeviceError(f"GINGHAM_ACCELERATE must be 0 or 1, but is {setting!r}")
        return (CpuDevice if setting == "0" else cls)(system.host_machine(), system.thread_count())

    @cached_property
    def sgemm(self) -> int:
        function = ctypes.CDLL(self.library)[self.function]
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    @cached_property
    def findings(self) -> Findings:
        """They are kept, so that one program gives the same bits from run to run."""
        key = self.library, self.function, platform.platform(), self.description, repr(THICKNESSES)
        unit = unit_for(self.machine.instructions, "float32")
        text = cached(key, lambda: json.dumps(trial.examine(self, unit, self.sgemm)).encode())
        return Findings(*json.loads(text))

    def by_library(self, product: Node) -> Node | None:
        """Give it the products that are as thick and as much work as one that it has won."""
        _, rows, columns, depth = product.op.sizes

        def is_as_large_as(thickness: int | None) -> bool:
            if thickness is None or min(rows, columns, depth) < thickness:
                return False
            return rows * columns * depth >= thickness * SIDE**2

        if (
            product.dtype == "float32"
            and is_as_large_as(min(THICKNESSES))  # A small model never waits for the trial.
            and matrices_of(product.op)
            and is_as_large_as(self.findings.least_thickness)
        ):
            unit = unit_for(self.machine.instructions, "float32")
            return BlasContract(**vars(product.op), unit=unit, sgemm=self.sgemm)(*product.inputs)
        return None

    def caveats(self) -> list[str]:
        found = self.findings
        if not found.is_right:
            return ["Accelerate is not used, since it got a product wrong"]
        pairs = zip(found.speedups, THICKNESSES, strict=False)
        speeds = ", ".join(f"{ratio:.2f} times at {thickness}" for ratio, thickness in pairs)
        thinnest = found.least_thickness
        use = f"has large float32 products with no extent under {thinnest}"
        return [
            f"Accelerate {use if thinnest else 'is not used'}",
            f"Its speed beside gingham's own, by a product's shortest extent, is {speeds}",
        ]
