"""Language models small enough to make in a test, with no download."""

import json

import keras
import numpy as np
from keras.src.utils.module_utils import LazyModule

hub = LazyModule("keras_hub")  # It imports TensorFlow if it can, which other tests do without.

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for m in messages %}\n{{ '<|im_start|>' + m.role + ': ' + m.content + eos_token }}"
    "{% endfor %}\n{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
)
WIDTH, VOCABULARY = 32, 300
SIZES = {"vocabulary_size": 64, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 32}
GROUPED = {"num_query_heads": 2, "num_key_value_heads": 1}
WINDOW = {"sliding_window_size": 8}
EXPERTS = {"num_experts": 2, "top_k": 1, "moe_intermediate_dim": 16}
FAMILIES = {
    "Llama": GROUPED,
    "GPT2": {"num_heads": 2, "max_sequence_length": 50},
    "Bloom": {"num_heads": 2},
    "Falcon": {"num_attention_heads": 2},
    "Gemma": GROUPED | WINDOW | {"head_dim": 16, "use_sliding_window_attention": True},
    "Gemma3": GROUPED
    | WINDOW
    | {"head_dim": 16, "image_size": 16, "use_sliding_window_attention": True},
    "GPTNeoX": {"num_heads": 2},
    "GptOss": GROUPED | {"num_experts": 2, "top_k": 1, "sliding_window": 8},
    "Mistral": GROUPED | {"sliding_window": 8},
    "Mixtral": GROUPED | {"num_experts": 2, "top_k": 1, "sliding_window": 8},
    "OPT": {"num_heads": 2, "max_sequence_length": 50},
    "Phi3": GROUPED,
    "Qwen": GROUPED,
    "QwenMoe": GROUPED | EXPERTS | {"shared_expert_intermediate_dim": 16},
    "Qwen3": GROUPED | {"head_dim": 16},
    "Qwen3Moe": GROUPED | EXPERTS | {"head_dim": 16},
    "SmolLM3": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "rope_layer_enabled_list": [True, False],
        "mlp_bias": False,
        "layer_types": ["attention"] * 2,
        "layer_norm_epsilon": 1e-5,
        "rope_theta": 1e4,
        "max_position_embeddings": 128,
        "partial_rotary_factor": 1.0,
    },
}


def made(family, sampler="greedy"):
    backbone = getattr(hub.models, f"{family}Backbone")(**SIZES, **FAMILIES[family])
    model = getattr(hub.models, f"{family}CausalLM")(backbone=backbone, preprocessor=None)
    scramble(model.weights)
    model.compile(sampler=sampler)
    return model


def publish(folder, **settings):
    """Write a Llama as a publisher would for transformers, with SmolLM2's kind of tokenizer."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet
    )
    texts = ["12", "(a", "\n\n", "the user and the assistant talk of a cafe, where the cat sleeps"]
    tokenizer.train_from_iterator(texts * 9, trainer)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words])
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(ends))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "rope_theta": 1000,
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-2,
        "max_position_embeddings": 4096,
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    square, wide, narrow = (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH // 2, WIDTH)
    shapes = {
        "self_attn.q_proj": square,
        "self_attn.o_proj": square,
        "mlp.down_proj": wide[::-1],
        "self_attn.k_proj": narrow,
        "self_attn.v_proj": narrow,
        "mlp.gate_proj": wide,
        "mlp.up_proj": wide,
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    random = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": (len(shape) == 1) + random.standard_normal(shape, "float32") * 0.3
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def load(preset, sampler="greedy", **options):
    model = hub.models.CausalLM.from_preset(str(preset), **options)
    model.compile(sampler=sampler)
    return model


def scramble(weights, seed=0):
    """Keras's small first weights would have a model give one token for ever."""
    random = np.random.default_rng(seed)
    for weight in weights:
        if len(weight.shape) > 1:
            weight.assign(random.standard_normal(weight.shape, "float32") * 0.3)


def prompts(lengths, width):
    mask = np.arange(width) < np.array(lengths)[:, None]
    tokens = np.random.default_rng(1).integers(3, 64, mask.shape, "int32")
    return {"token_ids": tokens * mask, "padding_mask": mask}


def outputs(model):
    return keras.ops.convert_to_numpy(model(prompts([8], 8))).astype("float32")
