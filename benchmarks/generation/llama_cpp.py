"""Time llama.cpp on the same sizes. Needs `gguf`, and llama-bench and llama-quantize on PATH."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
from sizes import FORMATS, LENGTH, PROMPT, SIZES


def write_model(path: Path, size: str) -> None:
    import gguf

    vocabulary, layers, heads, width, inner, key_heads = SIZES[size]
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(2048)
    writer.add_block_count(layers)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    keys = width // heads * key_heads
    block = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (width,)),
        **dict.fromkeys(["attn_q", "attn_output"], (width, width)),
        **dict.fromkeys(["attn_k", "attn_v"], (keys, width)),
        **dict.fromkeys(["ffn_gate", "ffn_up"], (inner, width)),
        "ffn_down": (width, inner),
    }
    shapes = {"output_norm": (width,)} | dict.fromkeys(
        ["token_embd", "output"], (vocabulary, width)
    )
    shapes |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, "float32") / 50)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rate(folder: Path, size: str, format: str, prompt: int, new: int, cached: int) -> float:
    """Return the tokens a second of a prompt, or of new tokens, after `cached` others."""
    whole, path = (folder / f"{size}_{name}.gguf" for name in ("float32", format))
    if not whole.exists():
        write_model(whole, size)
    if not path.exists():
        command = ["llama-quantize", str(whole), str(path), FORMATS[format]]
        subprocess.run(command, check=True, capture_output=True)
    options = {"m": path, "t": len(os.sched_getaffinity(0)), "p": prompt, "n": new, "d": cached}
    command = ["llama-bench", "-r", "3", "-o", "json"]
    command += [text for name, value in options.items() for text in (f"-{name}", str(value))]
    report = subprocess.run(command, check=True, capture_output=True)
    return float(np.median(json.loads(report.stdout)[0]["samples_ts"]))


def measure(folder: Path, size: str, format: str) -> dict[str, float]:
    new = rate(folder, size, format, 0, LENGTH - 1 - PROMPT, PROMPT)
    return {"new": new, "prompt": rate(folder, size, format, LENGTH, 0, 0)}
