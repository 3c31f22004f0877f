"""Time a new process up to its first token, beside transformers, and give its peak memory.

On Linux. Make the preset with: gingham chat NAME --quantize int4 --save FOLDER
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

ROUNDS, QUESTION = 3, "Why is the sky blue?"
THEIRS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": input()}]
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
model.generate(**prompt, max_new_tokens=1, streamer=TextStreamer(tokenizer, skip_prompt=True))
"""
OURS = """
import sys, keras_hub, keras_gingham
model = keras_hub.models.CausalLM.from_preset(sys.argv[1])
print(next(keras_gingham.stream(model, [{"role": "user", "content": input()}])), flush=True)
"""


def first_token(*arguments: str) -> tuple[float, float]:
    """Return the seconds to the first character, and the most megabytes that were resident."""
    start, pipe = time.perf_counter(), subprocess.PIPE
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "KERAS_BACKEND": "gingham"}
    options = {"stdin": pipe, "stdout": pipe, "stderr": subprocess.DEVNULL, "env": environment}
    child = subprocess.Popen([sys.executable, *arguments], text=True, **options)
    child.stdin.write(f"{QUESTION}\n")
    child.stdin.close()
    if not child.stdout.read(1):
        sys.exit(f"This printed nothing: {arguments}")
    seconds = time.perf_counter() - start
    child.stdout.read()
    return seconds, os.wait4(child.pid, 0)[2].ru_maxrss / 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("name", help="such as HuggingFaceTB/SmolLM2-135M-Instruct, downloaded")
    args = parser.parse_args()
    commands = {
        "gingham chat": ("-m", "gingham", "chat", args.folder, "--max-new-tokens", "16"),
        "keras_gingham.stream": ("-c", OURS, args.folder),
        "transformers": ("-c", THEIRS, args.name),
    }
    print("| | First token, s | Peak, MB |\n|---|--:|--:|")
    for name, command in commands.items():
        rounds = [first_token(*command) for _ in range(ROUNDS)]
        seconds, peak = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {seconds:.1f} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
