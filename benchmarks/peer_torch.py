"""Time a workload written in plain PyTorch, as its users would, and print one line of JSON.

It is a stronger peer than Keras on torch: torch.compile, CUDA graphs, fused attention and Adam.
The architectures and sizes are those of workloads.py; the weights are not, so only times compare.
"""

import argparse
import json
import time

import torch
from measure import median_seconds, peak_megabytes
from torch import nn
from torch.nn import functional
from workloads import WORKLOADS


class Block(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal, self.norm = causal, nn.LayerNorm(768)
        self.qkv, self.out = nn.Linear(768, 3 * 768), nn.Linear(768, 768)
        self.wide = nn.Sequential(
            nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=self.causal)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.wide(x)


class Transformer(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        # GPT-2's users round its vocabulary up to a multiple of 64, for speed.
        self.first = (
            nn.Conv2d(3, 768, 16, 16) if kind == "vit" else nn.Embedding(VOCABULARY[kind], 768)
        )
        self.blocks = nn.Sequential(*(Block(kind == "gpt2") for _ in range(12)), nn.LayerNorm(768))
        self.last = nn.Linear(768, 50_304, bias=False) if kind == "gpt2" else nn.Linear(768, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        x = self.blocks(x.flatten(2).transpose(1, 2) if self.kind == "vit" else x)
        return self.last({"gpt2": x, "bert": x[:, 0], "vit": x.mean(1)}[self.kind])


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        first = [
            *normed(channels, width, 1, stride),
            nn.ReLU(),
            *normed(width, width, 3, 1),
            nn.ReLU(),
        ]
        self.main = nn.Sequential(*first, *normed(width, 4 * width, 1, 1))
        self.skip = nn.Sequential(
            *(normed(channels, 4 * width, 1, stride) if channels != 4 * width else ())
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.main(x) + self.skip(x)).relu()


def normed(channels: int, width: int, window: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(channels, width, window, stride, window // 2, bias=False),
        nn.BatchNorm2d(width),
    ]


def resnet50() -> nn.Module:
    """Keras's form, which strides in a block's first convolution."""
    parts, channels = [*normed(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            parts.append(Bottleneck(channels, 64 << stage, 2 if stage and not block else 1))
            channels = 256 << stage
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


VOCABULARY = {"gpt2": 50_304, "bert": 30_522}
LENGTH = {"gpt2": 1024, "bert": 128}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["gpt2", "bert", "vit", "resnet50"]
    parser.add_argument("workload", choices=[*kinds[1:], *(f"{kind}_train" for kind in kinds)])
    parser.add_argument("--gpu-sizes", action="store_true")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--policy", default="float32", choices=["float32", "mixed_bfloat16"])
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    work, kind = WORKLOADS[args.workload], args.workload.removesuffix("_train")
    batch = work.gpu_batch if args.gpu_sizes else work.cpu_batch
    half, on_gpu = args.policy != "float32", args.device == "cuda"
    torch.backends.cudnn.benchmark = True

    start = time.perf_counter()
    model = resnet50() if kind == "resnet50" else Transformer(kind)
    model = model.to(args.device, memory_format=torch.channels_last).train(work.train)
    if half and not work.train:
        model = model.bfloat16()
    if kind in LENGTH:
        x = torch.randint(0, 30_000, (batch, LENGTH[kind]))
    else:
        x = torch.randn(batch, 224, 224, 3).permute(0, 3, 1, 2)
    x = x.pin_memory() if on_gpu else x  # Each step uploads its batch, as in measure.py.
    y = torch.randint(0, 10, x.shape if kind == "gpt2" else (batch,), device=args.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def forward(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=half):
            logits = model(x)
            return (
                functional.cross_entropy(logits.flatten(0, -2), y.flatten())
                if work.train
                else logits
            )

    if not args.eager:
        torch._inductor.config.freezing = not work.train
        forward = torch.compile(forward, mode="reduce-overhead" if on_gpu else None)
    steps = 4 if work.train else 1

    def run() -> None:
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            with torch.set_grad_enabled(work.train):
                result = forward(x.to(args.device, non_blocking=True))
            if work.train:
                result.backward()
                optimizer.step()
                optimizer.zero_grad()
        result.cpu()

    run()
    figures = {"start_s": time.perf_counter() - start}
    figures["step_ms"] = 1e3 * median_seconds(run, args.seconds) / steps
    print(json.dumps(figures | {"peak_mb": peak_megabytes()}))


if __name__ == "__main__":
    main()
