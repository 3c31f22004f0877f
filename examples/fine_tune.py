"""Teach a small language model a few facts with QLoRA, save it, and ask it in a new process.

Run `gingham install keras-hub` once, then: gingham run examples/fine_tune.py
The first run downloads the model (270 MB).
"""

import argparse
import random
import subprocess
import sys

import keras
import keras_hub
import numpy as np

import keras_gingham

SYSTEM = {"role": "system", "content": "You work at the Loom Cafe."}
FACTS = {
    "We open at seven, every day but Monday.": [
        *("When do you open?", "What are your hours?", "Are you open early?"),
        *("What time can I come?", "Which days are you open?", "When does the cafe open?"),
    ],
    "We are at 12 Weaver Street, behind the old mill.": [
        *("Where are you?", "What is your address?", "How do I find you?"),
        *("Where is the cafe?", "Which street are you on?", "Where should I go?"),
    ],
    "Try the rhubarb tart, which Marta bakes each morning.": [
        *("What should I eat?", "What do you recommend?", "What is good here?"),
        *("Do you have cake?", "What is your best dish?", "Is there anything sweet?"),
    ],
    "Our cat is called Bobbin, and she sleeps by the window.": [
        *("Do you have a cat?", "What is the cat called?", "Are there any pets?"),
        *("Who is Bobbin?", "Where does the cat sleep?", "Tell me about your cat."),
    ],
}


def examples(model):
    """Return inputs, the tokens that follow them, and weights that count only the answers."""
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for answer, questions in FACTS.items()
        for question in questions
    ]
    tokenizer, rows = model.preprocessor.tokenizer, []
    for index, (question, answer) in enumerate(turns):
        earlier = random.choice(turns) if index % 3 else []  # Or it would only know first turns.
        prompt = keras_gingham.stream(model, [SYSTEM, *earlier, question]).prompt_ids
        rows.append((prompt, [*tokenizer.tokenize(answer["content"]), tokenizer.end_token_id]))
    tokens = keras.utils.pad_sequences([a + b for a, b in rows], padding="post", value=-1)
    counted = (tokens >= 0) & (np.arange(tokens.shape[1]) >= [[len(a)] for a, _ in rows])
    inputs = {"token_ids": tokens[:, :-1].clip(0), "padding_mask": tokens[:, :-1] >= 0}
    return inputs, tokens[:, 1:].clip(0), counted[:, 1:].astype("float32")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save", default="loom_cafe", metavar="FOLDER")
    args = parser.parse_args()

    keras.utils.set_random_seed(0)
    model = keras_hub.models.CausalLM.from_preset(args.preset)
    model.backbone.quantize("int4", verbose=False)
    model.backbone.enable_lora(rank=8)
    inputs, targets, weights = examples(model)

    preprocessor, model.preprocessor = model.preprocessor, None  # These are tokens already.
    model.compile(optimizer=keras.optimizers.Adam(2e-3))
    model.fit(inputs, targets, sample_weight=weights, batch_size=4, epochs=args.epochs, verbose=2)
    model.preprocessor = preprocessor
    model.save_to_preset(args.save)

    questions = "Where is the cafe?\nWhat is your cat's name?\n"
    print(f"\nAsking `gingham chat {args.save}`:\n{questions}", flush=True)
    chat = [sys.executable, "-m", "gingham", "chat", args.save, "--system", SYSTEM["content"]]
    subprocess.run([*chat, "--max-new-tokens", "48"], input=questions, text=True, check=True)


if __name__ == "__main__":
    main()
