"""Answer a prompt with a small language model, which the first run downloads (270 MB).

Install KerasHub as docs/generation.md says, then: python examples/answer.py "Why is the sky blue?"
"""

import argparse

import gingham

gingham.install_backend()  # Before Keras is imported. `gingham run script.py` does the same.

import keras_hub  # noqa: E402

PRESET = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--length", type=int, default=128, help="in tokens, the prompt's included")
    args = parser.parse_args()

    model = keras_hub.models.CausalLM.from_preset(PRESET, dtype="bfloat16")
    if args.quantize:
        model.backbone.quantize(args.quantize, verbose=False)
    model.compile(sampler="greedy")
    print(model.generate(CHAT.format(args.prompt), args.length, strip_prompt=True))


if __name__ == "__main__":
    main()
