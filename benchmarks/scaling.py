"""Odd sizes, tenfold sizes, `fit` with its defaults, and an eager loop, each as a ratio.

Run it as `python benchmarks/scaling.py [odd|tenfold|defaults|eager ...]`. The last needs torch.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

os.environ.setdefault("KERAS_BACKEND", "gingham")
os.environ["KERAS_ALLOW_UNOFFICIAL_BACKEND"] = "1"

import keras
import numpy as np
import workloads
from keras import layers
from measure import arithmetic, compile_for_training, examples, peak_megabytes

from gingham.profiling.stopwatch import median_seconds

Step = Callable[[], object]


def convolutional(pixels: int = 32, channels: int = 96, depth: int = 3) -> keras.Model:
    # As a list: Keras rebuilds the whole model on each `add`, which is quadratic on any backend.
    stack = [keras.Input((pixels, pixels, 3))]
    for _ in range(depth):
        convolution = layers.Conv2D(channels, 3, padding="same", use_bias=False)
        stack += [convolution, layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D()])


def recurrent(length: int) -> keras.Model:
    return keras.Sequential([keras.Input((length, 16)), layers.LSTM(128), layers.Dense(10)])


def resnet(pixels: int) -> keras.Model:
    return keras.applications.ResNet50(weights=None, input_shape=(pixels, pixels, 3))


def training_step(model: keras.Model, batch: int) -> tuple[Step, int]:
    compile_for_training(model)
    x, y = examples(model, batch)
    model.train_on_batch(x, y)
    return lambda: model.train_on_batch(x, y), arithmetic(model, x, y)


def inference_step(model: keras.Model) -> tuple[Step, int]:
    x = examples(model, 1)[0]
    return lambda: model.predict_on_batch(x), arithmetic(model, x)


def time_ratio(first: Step, second: Step) -> float:
    """Take turns, so that a machine whose speed drifts slows both alike."""
    return statistics.median(
        median_seconds(first, 0.1) / median_seconds(second, 0.1) for _ in range(9)
    )


def odd() -> None:
    cases = {
        "convnet, batch": (lambda n: training_step(workloads.convnet(), n), 37, 32, 48),
        "mlp, batch": (lambda n: training_step(workloads.mlp(), n), 37, 32, 48),
        "channels": (lambda n: training_step(convolutional(32, n), 16), 100, 96, 128),
        "resnet50, pixels": (lambda n: inference_step(resnet(n)), 225, 224, 256),
    }
    for name, (make, size, *neighbours) in cases.items():
        uneven, uneven_flops = make(size)
        for neighbour in neighbours:
            even, even_flops = make(neighbour)
            share = time_ratio(even, uneven) * uneven_flops / even_flops
            print(f"{name} {size}: {share:.0%} of the rate at {neighbour}")


GROWING: dict[str, Callable[[int], tuple[keras.Model, int]]] = {
    "batch": lambda times: (workloads.convnet(), 32 * times),
    "sequence length": lambda times: (recurrent(100 * times), 32),
    "depth": lambda times: (convolutional(16, 64, 10 * times), 16),
}


def grown(kind: str, times: str) -> None:
    """Print the seconds to build, compile and train, and the memory that this adds."""
    before, start = peak_megabytes(), time.perf_counter()
    model, batch = GROWING[kind](int(times))
    compile_for_training(model)
    x, y = examples(model, 4 * batch)
    model.fit(x, y, batch, verbose=0)
    print(json.dumps([time.perf_counter() - start, peak_megabytes() - before]))


def apart(*arguments: str, backend: str = "gingham") -> np.ndarray:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"KERAS_BACKEND": backend, "GINGHAM_CACHE_DIR": cache}
        output = subprocess.check_output([sys.executable, __file__, *arguments], env=environment)
    return np.array(json.loads(output.splitlines()[-1]))


def tenfold() -> None:
    # These come first, since a child process starts with its parent's peak of memory.
    from_cold = {
        kind: [apart("--grown", kind, "10") / apart("--grown", kind, "1") for _ in range(3)]
        for kind in GROWING
    }
    for kind, grow in GROWING.items():
        whole, memory = np.median(from_cold[kind], axis=0)
        step = time_ratio(*[training_step(*grow(times))[0] for times in (10, 1)])
        print(
            f"tenfold {kind}: {whole:.1f}x with compiling, {step:.1f}x a step, {memory:.1f}x memory"
        )


def defaults() -> None:
    for name, steps in (("mlp", 64), ("convnet", 8)):
        work = workloads.WORKLOADS[name]
        compile_for_training(model := work.build())
        data = *examples(model, steps * work.cpu_batch), work.cpu_batch
        with contextlib.redirect_stdout(io.StringIO()):
            ratio = time_ratio(
                lambda model=model, data=data: model.fit(*data),
                lambda model=model, data=data: model.fit(*data, shuffle=False, verbose=0),
            )
        print(f"{name}: fit with its defaults takes {ratio:.2f}x the quiet time")


def eager_step() -> None:
    model, optimizer = workloads.convnet(), keras.optimizers.Adam(1e-5)
    loss, variables = keras.losses.SparseCategoricalCrossentropy(True), model.trainable_variables
    x, y = examples(model, 32)

    def with_torch() -> float:
        model.zero_grad()
        (value := loss(y, model(x, training=True))).backward()
        optimizer.apply([variable.value.grad for variable in variables], variables)
        return value.item()

    def with_gingham() -> float:
        import gingham

        value, gradients = gingham.value_and_grad(
            lambda: loss(y, model(x, training=True)), variables
        )()
        optimizer.apply(gradients, variables)
        return value.item()

    step = with_torch if keras.backend.backend() == "torch" else with_gingham
    step()
    print(median_seconds(step, 2))


def eager() -> None:
    ours, theirs = (1e3 * apart("--eager", backend=name) for name in ("gingham", "torch"))
    print(f"eager convnet step: {ours:.0f} ms, and {theirs:.0f} ms in torch")


if __name__ == "__main__":
    parts = {"tenfold": tenfold, "odd": odd, "defaults": defaults, "eager": eager}
    match sys.argv[1:]:
        case ["--grown", *rest]:
            grown(*rest)
        case ["--eager"]:
            eager_step()
        case names:
            for name in names or parts:
                parts[name]()
