"""Compile kernels for GPUs that are not here, with their makers' own compilers."""

import re
import subprocess
from dataclasses import dataclass
from types import SimpleNamespace

import pyopencl as cl

from gingham.compiler import plan
from gingham.compiler.program import Launch, walk
from gingham.core.devices import Interpreter
from gingham.gpu.dispatch import to_dispatch
from gingham.gpu.passes.target import GpuTarget
from gingham.testing import Case
from gingham_opencl.language import OPENCL_C
from gingham_opencl.vendors import traits_of
from platforms import hosts, provision

AMD, INTEL = 0x1002, 0x8086
GPUS = {  # The compiler's name for each, its maker, and the compute units that its driver counts.
    "gfx900": (AMD, 64),
    "gfx1030": (AMD, 36),
    "gfx1100": (AMD, 48),
    "tgllp": (INTEL, 96),  # Iris Xe.
    "dg2": (INTEL, 512),  # Arc.
}
_OPTIONS = ["-cl-std=CL1.2", "-cl-fp32-correctly-rounded-divide-sqrt"]


@dataclass(frozen=True)
class Usage:
    spilled_bytes: int
    registers: int = 0
    occupancy: int = 0  # Waves on a SIMD. Intel's compiler states none,
    width: int = 0  # but how many threads share one of its own.


def default_traits(gpu):
    maker, units = GPUS[gpu]
    return traits_of(
        SimpleNamespace(
            name=gpu,
            type=cl.device_type.GPU,
            vendor_id=maker,
            extensions="",
            local_mem_size=2**16,
            global_mem_size=2**33,
            max_mem_alloc_size=2**32,
            max_compute_units=units,
            max_clock_frequency=1500,
            max_work_group_size=256,
            max_work_item_sizes=[256] * 3,
            max_parameter_size=1024 if maker == AMD else 2048,
        )
    )


def kernels_of(build, traits):
    trial, device = Case(build.__name__, build).trial(), Interpreter("absent", "", traits)
    programs = plan(trial.graph, trial.roles, GpuTarget(device, traits))
    launches = [step for step in walk(programs.main.steps) if isinstance(step, Launch)]
    return [to_dispatch(launch, traits, OPENCL_C).kernel for launch in launches]


def compiled(gpu, kernels, folder):
    """Return what each kernel uses, by its name."""
    named = {kernel.name: kernel for kernel in kernels}
    source = folder / "kernels.cl"
    source.write_text(OPENCL_C.program(named.values()))
    usages = dict((_for_amd if GPUS[gpu][0] == AMD else _for_intel)(gpu, source))
    assert set(named) <= set(usages)
    return {name: usages[name] for name in named}


def _run(tree, *command, **options):
    words = [str(word) for word in (*hosts.inside(tree), *command)]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def _number(pattern, text):
    return int(found[1]) if (found := re.search(pattern + r": +(\d+)", text)) else 0


def _for_amd(gpu, source):
    target = ["--target=amdgcn-amd-amdhsa", f"-mcpu={gpu}", "-O3", "-S", "-o", "-"]
    libraries = "--rocm-device-lib-path=/usr/lib/llvm-17/lib/clang/17/amdgcn/bitcode"
    assembly = _run(provision.trixie(), "clang-19", "-xcl", *_OPTIONS, *target, libraries, source)
    for name, notes in re.findall(r"(?s)\.amdhsa_kernel (\w+)(.*?; Occupancy: \d+)", assembly):
        yield (
            name,
            Usage(*[_number(key, notes) for key in ("ScratchSize", "NumVgprs", "Occupancy")]),
        )


def _for_intel(gpu, source):
    tree = provision.intel_compiler()
    (ocloc,) = tree.glob("usr/bin/ocloc*")
    output = ["-output", "kernels", "-output_no_suffix", "-options", " ".join(_OPTIONS)]
    _run(tree, ocloc, "compile", "-file", source, "-device", gpu, *output, cwd=source.parent)
    notes = source.with_suffix(".bin").read_bytes().decode("latin-1")  # It holds them as YAML.
    for name, lines in re.findall(r"- name: +(\w+)\n((?: {4}.*\n)+)", notes):
        if "simd_size" in lines:
            scratch = re.findall(r"type: +scratch\n.*\n +size: +(\d+)", lines)
            spilled = max([_number("spill_size", lines), *map(int, scratch)])
            yield name, Usage(spilled, width=_number("simd_size", lines))
