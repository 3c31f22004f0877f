"""Builds MSL into shared libraries with the Clang and LLD inside ``ziglang``, and caches them."""

import functools
import hashlib
import importlib.metadata
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import ziglang

from . import lowering
from .hardware import Gpu
from .source import CompileError, Source

HERE = Path(__file__).parent
CACHE = HERE / "__pycache__" / "libraries"
ZIG = Path(ziglang.__file__).with_name("zig")

# x86-64-v3 converts halves in hardware, so that no support library is needed.
TARGET = (
    "-triple x86_64-linux-gnu -target-cpu x86-64-v3 -mrelocation-model pic -pic-level 2 -fno-plt"
)
LANGUAGE = """
    -x clcpp -cl-std=clc++2021 -cl-single-precision-constant -fdeclspec -relaxed-aliasing
    -cl-ext=-all,+cl_khr_fp16,+__opencl_c_generic_address_space
    -cl-ext=+__cl_clang_non_portable_kernel_param_types
    -fno-strict-float-cast-overflow -ftrivial-auto-var-init=pattern
    -fsanitize=thread,array-bounds -fsanitize-trap=array-bounds
    -ftrap-function=standin_array_overrun -ferror-limit 5 -fshow-overloads=best
    -Wno-everything -Werror=pre-c++17-compat -Werror=c++20-extensions -Werror=c++11-narrowing
    -Werror=return-type -Werror=unused-value -Werror=vla -Werror=c99-designator
"""
FAST_MATH = """
    -ffast-math -ffinite-math-only -menable-no-nans -menable-no-infs -fno-signed-zeros
    -mreassociate -freciprocal-math -funsafe-math-optimizations
"""
# The lowest level that inlines the vector types and folds what fast math lets it.
OPTIMISE = "-O1"
INSTRUMENT = "-fsanitize=thread -mllvm -tsan-instrument-func-entry-exit=0"


def runtime_library() -> Path:
    def build(target: Path) -> None:
        flags = "-O2 -std=c++20 -fvisibility=hidden -Wno-format-security -Werror -emit-obj"
        link(clang(flags, HERE / "runtime" / "runtime.cpp"), target)

    return cached("runtime", build)


def kernel_library(source: Source, gpu: Gpu, fast_math: bool) -> Path:
    safe = not fast_math or (gpu.honours_safe_math and source.opens_with("math_mode(safe)"))
    contraction = "off" if source.opens_with("contract(off)") else "on"
    math = f"-ffp-contract={contraction}" if safe else f"{FAST_MATH} -ffp-contract=fast"
    flags = f"{LANGUAGE} {math} {OPTIMISE}"
    prefix = "" if gpu.honours_precise else "#define precise fast\n"

    def build(target: Path) -> None:
        source.check_restrictions()
        signatures = list(source.signatures())
        entries = "".join(map(lowering.entry_points, signatures))
        module = clang(
            f"{flags} -emit-llvm -disable-llvm-passes -discard-value-names -fno-validate-pch",
            "-include-pch",
            precompiled_headers(source, flags),
            text=f'{prefix}#line 1 "program_source"\n{source.text}\n'
            f'#line 1 "entry points"\n{entries}',
        )
        prepared = lowering.prepare(module.decode(), [each.name for each in signatures])
        code = clang(f"-x ir {OPTIMISE} {INSTRUMENT} -emit-obj", text=prepared)
        link(code, target, runtime_library())

    return cached(flags + prefix + source.text, build)


def precompiled_headers(source: Source, flags: str) -> Path:
    """Parsing the headers takes longer than compiling a small kernel, so sources share them."""
    swizzles = " ".join(
        f"STANDIN_SWIZZLE({name}, Swizzle{len(lanes)}, {', '.join(map(str, lanes))})"
        for name, lanes in source.swizzles().items()
    )
    text = f"#define STANDIN_SWIZZLES {swizzles}\n#include <language.h>\n"
    if source.includes_library():
        text += "#include <metal_stdlib>\n"

    def build(target: Path) -> None:
        target.write_bytes(clang(f"{flags} -emit-pch -fpch-instantiate-templates", text=text))

    # Clang would take a header that has only been touched for another, and include it again.
    times = [path.stat().st_mtime for path in sorted(HERE.glob("include/*"))]
    return cached(f"headers{flags}{text}{times}", build)


def cached(key: str, build: Callable[[Path], None]) -> Path:
    entry = CACHE / hashlib.sha256(fingerprint() + key.encode()).hexdigest()
    if not entry.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            build(Path(scratch, "entry"))
            Path(scratch, "entry").replace(entry)
    return entry


@functools.cache
def fingerprint() -> bytes:
    """Everything but the source that a library depends on; it names the runtime by its path."""
    scripts = [HERE / f"{name}.py" for name in ("lowering", "source", "toolchain")]
    files = sorted([*scripts, *HERE.glob("include/*"), *HERE.glob("runtime/*")])
    setting = f"{importlib.metadata.version('ziglang')} {CACHE}".encode()
    return hashlib.sha256(b"".join([setting, *map(Path.read_bytes, files)])).digest()


def clang(flags: str, *arguments: str | Path, text: str = "") -> bytes:
    command = [ZIG, "clang", "-cc1", *TARGET.split(), *flags.split(), *arguments]
    command += ["-I", HERE / "include", "-o", "-"]
    result = subprocess.run(command, input=text.encode(), capture_output=True)
    if result.returncode:
        raise CompileError(result.stderr.decode())
    return result.stdout


def link(code: bytes, target: Path, *libraries: Path) -> None:
    objects = target.with_suffix(".o")
    objects.write_bytes(code)
    subprocess.run([ZIG, "ld.lld", "-shared", objects, *libraries, "-o", target], check=True)
