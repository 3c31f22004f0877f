"""Make the ONNX files that onnx_models.py is run on, as their publishers and users do.

Needs huggingface_hub, onnxruntime, onnx-ir, sympy, torch, safetensors and transformers.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer
from safetensors.torch import load_file
from torch import nn

PUBLISHED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro_int8": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"),
}
IMAGE = torch.rand(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), norm(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), norm(after)
        shortcut = [nn.Conv2d(before, after, 1, 2, bias=False), norm(after)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


norm = nn.BatchNorm2d


def resnet18() -> nn.Module:
    net = nn.Sequential()
    stem = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": norm(64), "relu": nn.ReLU()}
    parts = stem | {"pool": nn.MaxPool2d(3, 2, 1)}
    for n, width in enumerate([64, 128, 256, 512], 1):
        parts[f"layer{n}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    parts |= {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    for name, part in parts.items():
        net.add_module(name, part)
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net


def detector(path: Path) -> None:
    """Five convolutions with random weights, 2,352 boxes of 20 classes, and their suppression."""
    torch.manual_seed(0)
    widths = [3, 16, 32, 64, 64]
    steps = [nn.Conv2d(*widths[n : n + 2], 3, 1 + (n < 3), 1) for n in range(4)]
    net = nn.Sequential(
        *[part for conv in steps for part in (conv, nn.SiLU())], nn.Conv2d(64, 72, 1)
    )
    for conv in net[::2]:
        nn.init.kaiming_normal_(conv.weight)
    export(net, (IMAGE,), path, ["image"], ["raw"])
    model, cells = onnx.load(path), np.indices((28, 28)).reshape(2, -1).T.repeat(3, 0) * 8
    tail = onnx.parser.parse_graph("""tail () => (float[K, 4] found, int64[K, 3] chosen) {
        last = Transpose <perm = [0, 2, 3, 1]> (raw)
        rows = Reshape (last, shape)
        squashed = Sigmoid (rows)
        offsets, by_box = Split <axis = 2> (squashed, parts)
        scaled = Mul (offsets, reach)
        boxes = Add (scaled, centres)
        scores = Transpose <perm = [0, 2, 1]> (by_box)
        chosen = NonMaxSuppression <center_point_box = 1> (boxes, scores, most, overlap, least)
        which = Gather <axis = 1> (chosen, two)
        all = Squeeze (boxes)
        found = Gather (all, which)
    }""")
    constants = {"shape": [1, -1, 24], "parts": [4, 20], "most": 20, "two": 2}
    floats = {"reach": [8, 8, 96, 96], "centres": np.pad(cells, [(0, 0), (0, 2)])}
    floats |= {"overlap": 0.45, "least": 0.55}
    constants |= {name: np.float32(values) for name, values in floats.items()}
    stored = [onnx.numpy_helper.from_array(np.array(x), name) for name, x in constants.items()]
    model.graph.initializer.extend(stored)
    model.graph.node.extend(tail.node)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
    onnx.save(model, path)


def llama(path: Path) -> None:
    """SmolLM2-135M, as ONNX Runtime's builder of language models writes it, with int4 weights."""
    stored = load_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    weights = {name.replace(".", "_")[6:-7]: x.float().numpy() for name, x in stored.items()}
    angles = np.outer(np.arange(2048), 1e5 ** -(np.arange(32) / 32))
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "table": weights["embed_tokens"]}
    constants = {n: np.float32(x) for n, x in constants.items()} | {"one": np.array([1])}
    constants |= {name: x.T for name, x in weights.items()}
    norm = "com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 1e-5>"
    start = """lengths = ReduceSum (attention_mask, one) less = Sub (lengths, one)
        lasts = Cast <to = 6> (less) shape = Shape <start = 1> (attention_mask)
        length = Squeeze (shape) total = Cast <to = 6> (length) r0 = Gather (table, input_ids)
        x0 = SimplifiedLayerNormalization <epsilon = 1e-5> (r0, layers_0_input_layernorm)"""
    lines = [start]
    for n in range(30):
        own, after = f"layers_{n}", f"layers_{n + 1}_input_layernorm" if n < 29 else "norm"
        lines += [f"{c}{n} = MatMul (x{n}, {own}_self_attn_{c}_proj)" for c in "qkv"]
        lines.append(f"""a{n}, key{n}, value{n} = com.microsoft.GroupQueryAttention
            <num_heads = 9, kv_num_heads = 3, do_rotary = 1>
            (q{n}, k{n}, v{n}, past_key{n}, past_value{n}, lasts, total, cos, sin)
            o{n} = MatMul (a{n}, {own}_self_attn_o_proj)
            h{n}, "", "", s{n} = {norm} (o{n}, r{n}, {own}_post_attention_layernorm)
            g{n} = MatMul (h{n}, {own}_mlp_gate_proj) u{n} = MatMul (h{n}, {own}_mlp_up_proj)
            e{n} = Sigmoid (g{n}) f{n} = Mul (g{n}, e{n}) m{n} = Mul (f{n}, u{n})
            d{n} = MatMul (m{n}, {own}_mlp_down_proj)
            x{n + 1}, "", "", r{n + 1} = {norm} (d{n}, s{n}, {after})""")
    caches = [f"{part}{n}" for n in range(30) for part in ("key", "value")]
    pasts = ", ".join(f"float[batch, 3, past, 64] past_{name}" for name in caches)
    presents = ", ".join(f"float[batch, 3, total, 64] {name}" for name in caches)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        llama (int64[batch, length] input_ids, int64[batch, total] attention_mask, {pasts})
        => (float[batch, length, 49152] logits, {presents})
        {{ {" ".join(lines)} logits = MatMul (x30, embed_tokens) }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in constants.items())
    (narrowed := MatMulNBitsQuantizer(model, block_size=32)).process()
    narrowed.model.save_model_to_file(path)


def distilgpt2(path: Path) -> None:
    """As torch exports it, with a key/value cache that grows by one with each token."""
    from transformers import DynamicCache, GPT2LMHeadModel

    class Cached(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = GPT2LMHeadModel.from_pretrained(
                "distilbert/distilgpt2", attn_implementation="eager", use_kernels=False
            )

        def forward(self, ids, mask, *past):
            cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
            logits = self.model(ids, past_key_values=cache, attention_mask=mask).logits
            return logits, *[x for layer in cache.layers for x in (layer.keys, layer.values)]

    caches = [f"{part}{n}" for n in range(6) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", *[f"past_{name}" for name in caches]]
    axes = {name: {0: "batch", 2: "past"} for name in inputs[2:]}
    axes |= {"input_ids": {0: "batch", 1: "length"}, "attention_mask": {0: "batch", 1: "total"}}
    given = torch.ones(2, 3).long(), torch.ones(2, 8).long(), *torch.rand(12, 2, 12, 5, 64)
    export(Cached().eval(), given, path, inputs, ["logits", *caches], dynamic_axes=axes)


def export(net: nn.Module, given: tuple, path: Path, inputs: list, outputs: list, **more) -> None:
    names = {"input_names": inputs, "output_names": outputs, **more}
    torch.onnx.export(net, given, path, opset_version=17, dynamo=False, **names)


class Images(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.feeds = iter([{"image": IMAGE.numpy() * scale} for scale in (0.5, 1)])

    def get_next(self):
        return next(self.feeds, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    for name, source in PUBLISHED.items():
        (folder / f"{name}.onnx").write_bytes(Path(hf_hub_download(*source)).read_bytes())
    minilm = str(folder / "minilm.onnx")
    optimizer.optimize_model(minilm, "bert", 12, 384).save_model_to_file(
        f"{minilm[:-5]}_fused.onnx"
    )
    halved = optimizer.BertOnnxModel(onnx.load(minilm))
    halved.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    halved.save_model_to_file(f"{minilm[:-5]}_float16.onnx")
    (narrowed := MatMulNBitsQuantizer(onnx.load(minilm), block_size=32)).process()
    narrowed.model.save_model_to_file(f"{minilm[:-5]}_int4.onnx")

    export(resnet18().eval(), (IMAGE,), folder / "resnet18.onnx", ["image"], ["logits"])
    quantization.quantize_static(folder / "resnet18.onnx", folder / "resnet18_qdq.onnx", Images())
    detector(folder / "detector.onnx")
    llama(folder / "llama_int4.onnx")
    distilgpt2(folder / "distilgpt2.onnx")

    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(
        "openai/whisper-tiny", attn_implementation="eager", use_kernels=False
    ).encoder
    export(encoder, (torch.rand(1, 80, 3000),), folder / "whisper_encoder.onnx", ["mel"], ["y"])


if __name__ == "__main__":
    main()
