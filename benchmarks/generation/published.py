"""Check published models against transformers, in float32, as Markdown.

Logits are compared by their largest difference, as a share of the largest logit.
"""

import argparse
import tempfile

import numpy as np
import torch
from hub import models
from transformers import AutoModelForCausalLM, AutoTokenizer

import keras_gingham

NEW = 24
TEXTS = [
    "In 2024, 12345 people (or so) paid $3.50.\n\nThey'LL say it's f(x)=x**2;\r\n\tdone   ",
    "Cafe\u0301, café, 猫が好き 🐈‍⬛, Привет, ١٢٣ and {{ 1 + 1 }}",
    "Gingham is a plain-woven cotton cloth, usually",
]


def compare(name: str) -> list[object]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    ours = models.CausalLM.from_preset(f"hf://{name}", dtype="float32")
    ours.compile(sampler="greedy")
    same = [
        ours.preprocessor.tokenizer.tokenize(text).tolist()
        == tokenizer.encode(text, add_special_tokens=False)
        for text in TEXTS
    ]
    prompt = TEXTS[-1]
    if tokenizer.chat_template:
        roles = ("user", "assistant", "user")
        prompt = [{"role": role, "content": x} for role, x in zip(roles, TEXTS, strict=True)]
        laid_out = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        same.append(keras_gingham.stream(ours, prompt).prompt_ids == laid_out)
    answer = keras_gingham.stream(ours, prompt, NEW)
    list(answer)
    ids = np.array([answer.prompt_ids + answer.token_ids], "int32")
    logits = np.asarray(ours({"token_ids": ids, "padding_mask": ids >= 0}))

    def their_logits(source: str) -> np.ndarray:
        theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with torch.no_grad():
            return theirs(torch.tensor(ids).long()).logits.numpy()

    exact = their_logits(name)
    agreed = exact[0, len(answer.prompt_ids) - 1 : -1].argmax(-1) == answer.token_ids
    with tempfile.TemporaryDirectory() as folder:
        try:
            ours.export_to_transformers(folder)
        except ValueError as error:
            exported = str(error)
        else:
            exported = f"{np.abs(their_logits(folder) - exact).max() / np.abs(exact).max():.0e}"
            again = AutoTokenizer.from_pretrained(folder)
            same += [again.tokenize(text) == tokenizer.tokenize(text) for text in TEXTS]
    difference = np.abs(logits - exact).max() / np.abs(exact).max()
    return [name, all(same), f"{difference:.0e}", f"{agreed.sum()} of {agreed.size}", exported]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="such as openai-community/gpt2")
    print("| | Same token ids | Logits | Same greedy tokens | Logits, exported |")
    print("|---|---|--:|--:|--:|")
    for name in parser.parse_args().names:
        print(f"| {' | '.join(map(str, compare(name)))} |", flush=True)


if __name__ == "__main__":
    main()
