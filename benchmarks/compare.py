"""Time gingham beside other Keras backends, each cell in a process of its own, as Markdown.

gingham runs twice: with an empty kernel cache, then with the cache that the first run left. A
speed-up is over the fastest peer, and counts only where the numbers agree with the first peer's.
The peer `pytorch` is `peer_torch.py`. That is not Keras, and has other weights: only times compare.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import numpy as np

GROUPS = {
    "training": ["mlp", "convnet", "lstm", "text_gru", "transformer", "tiny_yolo"],
    "inference": ["mobilenet", "resnet50", "inception_v3", "xception", "vgg16", "vgg19"],
    "large_training": [
        f"{model}_train"
        for model in ("gpt2", "bert", "vit", "resnet50", "efficientnet", "convnext")
    ],
    "generative_training": ["llama_train", "unet_train"],
    "tiny_generative_training": ["tiny_llama_train", "tiny_unet_train"],
    "large_inference": ["bert", "vit", "convnext"],
    "embedding_training": ["recommender"],
}
DEFAULT_GROUPS = ["training", "inference"]
INFERENCE_ONLY = ("openvino",)
PLAIN_PYTORCH = "pytorch"
CELL_LIMIT_SECONDS = 300

Figures = dict[str, Any]


def measure(backend: str, arguments: list[str], cache: str) -> Figures | None:
    script, backend = (
        ("peer_torch.py", "torch") if backend == PLAIN_PYTORCH else ("measure.py", backend)
    )
    settings = {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
    environment = os.environ | settings | {"GINGHAM_CACHE_DIR": cache}
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=CELL_LIMIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        print(f"{arguments[0]} took too long on {backend}", file=sys.stderr)
        return None
    if done.returncode:
        print(f"{arguments[0]} failed on {backend}: {done.stderr[-400:]}", file=sys.stderr)
        return None
    return json.loads(done.stdout.splitlines()[-1])


def difference(ours: Figures, theirs: Figures) -> float | None:
    if (expected := theirs.get("values")) is None:
        return None
    return float(np.linalg.norm(np.subtract(ours["values"], expected)) / np.linalg.norm(expected))


def blas_gflops() -> float:
    """Return the best rate of a large product in NumPy's BLAS, which stands for the CPU's limit."""
    matrix = np.random.default_rng(0).standard_normal((2048, 2048), "float32")
    return 2 * 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8)) / 1e9


def table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]) + "\n"


def compare(group: str, names: list[str], options: argparse.Namespace) -> bool:
    trains = group.endswith("training")
    peers = [peer for peer in options.peers if not (trains and peer in INFERENCE_ONLY)]
    extra = ["--seconds", options.seconds, "--policy", options.policy]
    extra += ["--gpu-sizes"] if options.gpu_sizes else []
    steps, starts, speedups = [], [], []
    for name in names:
        limit = options.limit_gflops or blas_gflops()
        with tempfile.TemporaryDirectory() as cache:
            cold = measure("gingham", [name, *extra, "--seconds", "0"], cache)
            ours, *theirs = (measure(each, [name, *extra], cache) for each in ["gingham", *peers])
        if not (cold and ours and theirs[0]):
            continue
        error = difference(ours, theirs[0])
        if error is not None and not error <= options.tolerance:
            print(f"{name} differs from {peers[0]} by {error:.0e}", file=sys.stderr)
            continue
        speedups.append(min(run["step_ms"] for run in theirs if run) / ours["step_ms"])
        times = [f"{run['step_ms']:.2f}" if run else "-" for run in [ours, *theirs]]
        work = f"{ours['flops'] / 1e9:.2f}", f"{ours['flops'] / ours['step_ms'] / 1e6 / limit:.0%}"
        steps.append(
            [name, *times, f"{speedups[-1]:.2f}x", "-" if error is None else f"{error:.0e}", *work]
        )
        seconds = [f"{run['start_s']:.1f}" for run in (cold, ours, theirs[0])]
        leanest = min(run["peak_mb"] for run in theirs if run)
        starts.append(
            [name, *seconds, f"{max(cold['peak_mb'], ours['peak_mb']):.0f}", f"{leanest:.0f}"]
        )
        print(*steps[-1], *starts[-1][1:], f"limit {limit:.0f}", file=sys.stderr)
    print(
        table(
            [f"{group}, ms", "gingham", *peers, "speed-up", "error", "GFLOP", "of the limit"], steps
        )
    )
    start_header = ["empty cache, s", "warm cache, s", f"{peers[0]}, s", "MB", "leanest peer, MB"]
    print(table([group, *start_header], starts))
    if speedups:
        print(f"{group}: geometric mean {statistics.geometric_mean(speedups):.2f}x\n", flush=True)
    return len(speedups) == len(names)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", metavar="PEER")
    parser.add_argument("--only", nargs="+", default=DEFAULT_GROUPS, metavar="WORKLOAD_OR_GROUP")
    parser.add_argument("--gpu-sizes", action="store_true", help="use the larger batches")
    parser.add_argument("--seconds", default="2", help="steady time measured for each cell")
    parser.add_argument("--policy", default="float32", help="a dtype policy, for every backend")
    parser.add_argument(
        "--tolerance", type=float, default=1e-3, help="use 1e-2 beside TF32, 5e-2 in bfloat16"
    )
    parser.add_argument("--limit-gflops", type=float, help="by default, that of NumPy's BLAS")
    options = parser.parse_args()
    chosen = {
        group: [name for name in names if {name, group} & {*options.only}]
        for group, names in GROUPS.items()
    }
    agreed = [compare(group, names, options) for group, names in chosen.items() if names]
    return int(not all(agreed))


if __name__ == "__main__":
    sys.exit(main())
