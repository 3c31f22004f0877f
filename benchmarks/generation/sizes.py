"""The Llama-shaped models that are timed, and how much they generate."""

from typing import NamedTuple

LENGTH, PROMPT = 192, 128
FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
"""Each of Keras's formats, with llama.cpp's nearest."""


class Size(NamedTuple):
    vocabulary: int
    layers: int
    heads: int
    width: int
    inner_width: int
    key_heads: int


SIZES = {"135m": Size(49_152, 30, 9, 576, 1536, 3), "1b": Size(128_256, 16, 32, 2048, 8192, 8)}
