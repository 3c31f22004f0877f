"""Time generation beside llama.cpp or another Keras backend, in each format, as Markdown."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import llama_cpp
from sizes import FORMATS, SIZES


def decode(backend: str, *arguments: object) -> str:
    """Run `decode.py` in a process of its own, and return what it prints."""
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
    command = [sys.executable, str(Path(__file__).with_name("decode.py")), *map(str, arguments)]
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("peer", help="llama.cpp, or a backend such as jax")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[*FORMATS])
    parser.add_argument("--dtype", default="float32", help="what quantized models compute in")
    parser.add_argument("--models", type=Path, default=Path("build/models"), help="kept for reuse")
    args = parser.parse_args()
    args.models.mkdir(parents=True, exist_ok=True)

    print(f"| | New | {args.peer} | Prompt | {args.peer} | Weights, MB | Resident, MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    ratios = []
    for format in args.formats:
        path = args.models / f"{args.size}_{format}_{args.dtype}.keras"
        if not path.exists():
            decode("gingham", path, "--save", args.size, "--format", format, "--dtype", args.dtype)
        ours = json.loads(decode("gingham", path))
        if args.peer == "llama.cpp":
            peer = llama_cpp.measure(args.models, args.size, format)
        else:
            peer = json.loads(decode(args.peer, path))
        cells = [each[name] for name in ("new", "prompt") for each in (ours, peer)]
        cells += [ours["stored_mb"], ours["resident_mb"]]
        print(f"| {format} | {' | '.join(f'{cell:,.0f}' for cell in cells)} |", flush=True)
        ratios.append(ours["new"] / peer["new"])
    print(
        f"\nNew tokens: {statistics.geometric_mean(ratios):.2f}x, and at least {min(ratios):.2f}x."
    )


if __name__ == "__main__":
    main()
