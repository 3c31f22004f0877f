"""Compare a real model's logits with JAX's, in each format, as Markdown.

The last token's logits come from a step over the cache, as in generation. Differences are the
largest over all logits, as a share of the largest logit.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sizes import FORMATS

TEXT = "Gingham is a plain-woven cotton cloth, usually checked in white and one other colour."


def save_logits(preset: str, path: str) -> None:
    from hub import keras, models

    logits = {}
    for format in FORMATS:
        is_quantized = format.startswith("int")
        model = models.CausalLM.from_preset(preset, dtype="float32" if is_quantized else format)
        if is_quantized:
            gc.freeze()  # Or Keras's collection after each layer takes minutes on JAX.
            model.backbone.quantize(format)
            gc.unfreeze()
        ids = np.array(model.preprocessor.tokenizer(TEXT), "int32")[None]

        def both(ids: np.ndarray, model: keras.Model = model) -> object:
            last = ids.shape[1] - 1
            _, cache = model._build_cache(ids)
            prompt = model({"token_ids": ids, "padding_mask": ids >= 0})[:, :last]
            step = model.call_with_cache(ids[:, last:], cache, last)[0]
            return keras.ops.cast(keras.ops.concatenate([prompt, step], 1)[0], "float32")

        if keras.backend.backend() == "gingham":
            import gingham

            both = gingham.jit(both)
        logits[format] = keras.ops.convert_to_numpy(both(ids))
    np.savez(path, **logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="such as hf://openai-community/gpt2")
    parser.add_argument("--save", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.save:
        save_logits(args.preset, args.save)
        return

    found = []
    with tempfile.TemporaryDirectory() as folder:
        for backend in ("gingham", "jax"):
            path = Path(folder, f"{backend}.npz")
            settings = {"KERAS_BACKEND": backend, "KERAS_ALLOW_UNOFFICIAL_BACKEND": "1"}
            command = [sys.executable, __file__, args.preset, "--save", str(path)]
            subprocess.run(
                command, env=os.environ | settings, check=True, stdout=subprocess.DEVNULL
            )
            found.append(dict(np.load(path)))
    ours, theirs = found
    exact = theirs["float32"]
    print("| | From JAX's | From float32 | JAX's from float32 | Same next token as JAX |")
    print("|---|--:|--:|--:|--:|")
    for format in FORMATS:
        pairs = (ours[format], theirs[format]), (ours[format], exact), (theirs[format], exact)
        cells = [f"{np.abs(a - b).max() / np.abs(exact).max():.1e}" for a, b in pairs]
        same = ours[format].argmax(1) == theirs[format].argmax(1)
        print(f"| {format} | {' | '.join(cells)} | {same.sum()} of {same.size} |")


if __name__ == "__main__":
    main()
