"""Tiny generated checkpoints. No matrix is square, and heads are not the square of KV heads, so mix-ups show."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BF16 = ml_dtypes.bfloat16


def llama_config(**changes):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": 320,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        **changes,
    }


def llama_shapes(config):
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens.weight": (vocab, hidden)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    return shapes | ({} if config.get("tie_word_embeddings") else {"lm_head.weight": (vocab, hidden)})


def random_weights(shapes, dtype=BF16, seed=0):
    """Norm weights lie near 1, the rest near 0."""
    random = np.random.default_rng(seed)
    return {
        name: np.asarray(random.standard_normal(shape, np.float32) * 0.05 + name.endswith("norm.weight")).astype(dtype)
        for name, shape in shapes.items()
    }


def save_checkpoint(folder, weights, config=None, shards=1, index=True):
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[position * shards // len(weights)] for position, name in enumerate(weights)}
    for file in files:
        held = {name: weights[name] for name in weights if weight_map[name] == file}
        save_file(held, folder / file, metadata={"format": "pt"})
    if shards > 1 and index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return folder


def save_tokenizer(folder, size=320):
    """A byte-level BPE tokenizer of at most `size` tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["the quick brown fox jumps over the lazy dog, then the other dogs follow"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_llama(folder, dtype=BF16, seed=0, shards=1, **changes):
    """Write a Llama with its tokenizer, and return its weights."""
    config = llama_config(torch_dtype=np.dtype(dtype).name, **changes)
    weights = random_weights(llama_shapes(config), dtype, seed)
    save_checkpoint(folder, weights, config, shards)
    save_tokenizer(folder, config["vocab_size"])
    return weights


def load_weights(folder):
    """Every tensor of a folder, as MLX reads it."""
    import mlx.core as mx

    return {name: array for file in sorted(folder.glob("*.safetensors")) for name, array in mx.load(str(file)).items()}


def differing(ours, theirs):
    """The names that are missing from either set of MLX arrays, or differ in type, shape or any bit."""
    import mlx.core as mx

    def content(array):
        return array.dtype, array.shape, np.array(mx.contiguous(array).reshape(-1).view(mx.uint8)).tobytes()

    unequal = {name for name in ours.keys() & theirs.keys() if content(ours[name]) != content(theirs[name])}
    return sorted(unequal | (ours.keys() ^ theirs.keys()))
