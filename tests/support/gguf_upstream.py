"""A script: transformers saves and runs each model of a JSON list, and llama.cpp's converter converts it.

It is one child process for all models, since its imports are slow and the converter brings its own `gguf` package.
"""

import json
import logging
import os
import sys
from pathlib import Path
from unittest.mock import patch


def randomize(model):
    """Large enough for attention, biases and norms to matter, and exact in BF16."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        centre = "norm" in name and "gemma" not in model.config.model_type
        spread = 0.3 if "norm" in name or "sinks" in name else 0.08
        weight.data = (torch.randn_like(weight) * spread + centre).bfloat16().float()


def pack_experts(model):
    """Give gpt-oss's experts values that MXFP4 holds, and return them as OpenAI stores them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = {}
    for name, weight in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            groups = (weight.shape[0], weight.shape[2], weight.shape[1] // 32)
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = packed[f"{name}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
            weight.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return packed


def save_logits(model, folder, ids):
    with torch.no_grad():
        model(torch.tensor([ids]), logits_to_keep=1).logits.numpy().tofile(folder.with_suffix(".logits"))


def save_and_run(folder, job):
    (folder / "config.json").write_text(json.dumps(job["config"]))
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomize(model)
    packed = pack_experts(model) if job.get("mxfp4") else {}
    save_logits(model, folder, job["ids"])
    model.bfloat16().save_pretrained(folder, save_original_format=not job.get("fused"))
    if job.get("classic"):
        quantization = {"quantization_config": {"quant_method": "mxfp4"}} if packed else {}
        classes = {"architectures": [type(model).__name__]}
        (folder / "config.json").write_text(json.dumps(job["config"] | classes | quantization))
    if packed:
        plain = load_file(folder / "model.safetensors")
        plain = {name: weight.clone() for name, weight in plain.items() if f"{name}_blocks" not in packed}
        save_file(plain | packed, folder / "model.safetensors", {"format": "pt"})


def convert(folder, output, splitting):
    arguments = ["", str(folder), "--outtype", "bf16", "--outfile", output]
    # It knows a tokenizer by a hash of sample ids, which no generated vocabulary has.
    recognise = (lambda *_: splitting) if splitting else TextModel.get_vocab_base_pre
    # Under transformers 5 it misses Phi-3's `rope_scaling` and silently drops the factors, so it is given them.
    config = json.loads((folder / "config.json").read_text())
    restored = {"rope_scaling": config["rope_scaling"]} if config["model_type"] == "phi3" else {}
    settings = ModelBase.load_hparams(folder, False) | restored
    with (
        patch.object(sys, "argv", arguments),
        patch.object(TextModel, "get_vocab_base_pre", recognise),
        patch.object(ModelBase, "load_hparams", return_value=settings),
    ):
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    sys.path[0] = os.environ["LLAMA_CPP_SOURCE"]
    import convert_hf_to_gguf
    import torch
    import transformers
    from conversion.base import ModelBase, TextModel
    from safetensors.torch import load_file, save_file

    logging.disable(logging.WARNING)
    for job in json.load(sys.stdin):
        folder = Path(job["folder"])
        if "config" in job:
            save_and_run(folder, job)
        else:
            save_logits(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), folder, job["ids"])
        if job["output"]:
            convert(folder, job["output"], job.get("splitting"))
