"""The networks of `gingham bench`, and their measurement on whichever backend Keras has."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gingham.cli.subjects import arithmetic, models
from gingham.profiling.stopwatch import median_seconds

APPLICATIONS = {
    "densenet121": "DenseNet121",
    "densenet169": "DenseNet169",
    "densenet201": "DenseNet201",
    "inception_resnet_v2": "InceptionResNetV2",
    "inception_v3": "InceptionV3",
    "mobilenet": "MobileNet",
    "mobilenet_v2": "MobileNetV2",
    "nasnet_large": "NASNetLarge",
    "nasnet_mobile": "NASNetMobile",
    "resnet50": "ResNet50",
    "resnet50_v2": "ResNet50V2",
    "vgg16": "VGG16",
    "vgg19": "VGG19",
    "xception": "Xception",
}
NETWORKS = sorted([*APPLICATIONS, "imdb_lstm"])

CHECKED_ROWS = 2  # In inference, rows are independent, and the reference is slow.
_SAMPLED_WEIGHTS = 1024  # Of each variable, to compare an update by.
_VOCABULARY, _WORDS, _WIDTH = 20_000, 80, 128
# Between LeCun's 1 and He's 2: without trained statistics, activations then neither vanish in a
# deep plain network nor overflow float16 in a residual one.
_WEIGHT_GAIN = 1.5


@dataclass(frozen=True)
class Job:
    network: str
    train: bool
    batch_size: int
    batches: int  # To time. None are for the reference.
    fp16: bool
    sample: dict[str, Any] | None = None  # A `Sample`, where the network is a file.


def measure(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Run in a process of its own, whose environment picks the backend and the device."""
    import keras

    job = Job(**settings)
    keras.config.set_dtype_policy("mixed_float16" if job.fp16 else "float32")
    model = _build(keras, job.network)
    x, y = _batch(model, job.batch_size)
    if job.train:
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        # Loss scaling would skip the first steps, whose update is what is compared.
        model.compile(keras.optimizers.SGD(1e-3), loss, auto_scale_loss=False)
        before = _sample_weights(keras, model)

    def step() -> np.ndarray:
        result = model.train_on_batch(x, y) if job.train else model.predict_on_batch(x)
        return np.asarray(result, "float64")

    start, result = time.perf_counter(), step()
    first_seconds = time.perf_counter() - start
    if job.train:
        moves = [*map(np.subtract, _sample_weights(keras, model), before)]
        lengths = [float(np.linalg.norm(move)) for move in moves]
        answer = {"loss": [result.item()], "update_lengths": lengths}
        if not job.fp16:  # Rounding to float16 turns deep gradients too far to compare.
            answer["update"] = np.concatenate(moves).tolist()
    else:
        answer = {"outputs": result[:CHECKED_ROWS].ravel().tolist()}
    report: dict[str, Any] = {"answer": answer}
    if job.batches:
        latency = median_seconds(step, runs=job.batches)
        report |= {"compile_seconds": max(0.0, first_seconds - latency), "latency_seconds": latency}
        if keras.backend.backend() == "gingham":
            # By convention: a product's two gradients each cost as much as it does.
            flops = arithmetic.flops(models.forward(model, x).graph.nodes)
            report["flops"] = flops * (3 if job.train else 1)
    yield report


def _build(keras: Any, network: str) -> Any:
    """Return a network that gives logits, with the same weights and sums on every backend."""
    if network in APPLICATIONS:
        build = getattr(keras.applications, APPLICATIONS[network])
        model = build(weights=None, classifier_activation=None)
    else:
        model = keras.Sequential(
            [
                keras.Input((_WORDS,), dtype="int32"),
                keras.layers.Embedding(_VOCABULARY, _WIDTH),
                keras.layers.LSTM(_WIDTH),
                keras.layers.Dense(2),
            ]
        )
    random = np.random.default_rng(0)
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
        for weight in layer.weights:
            if len(shape := tuple(weight.shape)) > 1:
                scale = math.sqrt(_WEIGHT_GAIN / _fan_in(keras, layer, weight))
                weight.assign(random.standard_normal(shape, "float32") * np.float32(scale))
    return model


def _fan_in(keras: Any, layer: Any, weight: Any) -> int:
    if isinstance(layer, keras.layers.Embedding):
        return 1
    is_depthwise = isinstance(layer, keras.layers.DepthwiseConv2D) or "depthwise" in weight.name
    return math.prod(weight.shape[: -2 if is_depthwise else -1])


def _batch(model: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return inputs and labels, whose first rows are the same whatever their number."""
    random, shape = np.random.default_rng(1), (rows, *model.input_shape[1:])
    if model.inputs[0].dtype == "int32":
        x = random.integers(0, _VOCABULARY, shape, "int32")
    else:
        x = random.standard_normal(shape, "float32")
    return x, np.arange(rows, dtype="int32") % model.output_shape[-1]


def _sample_weights(keras: Any, model: Any) -> list[np.ndarray]:
    arrays = (keras.ops.convert_to_numpy(weight).ravel() for weight in model.trainable_weights)
    return [array[:: 1 + array.size // _SAMPLED_WEIGHTS].astype("float64") for array in arrays]
