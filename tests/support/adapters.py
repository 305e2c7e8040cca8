"""Generated adapters. Alpha is not the rank and B is not zero, so a wrong scale or a missed pair shows."""

import json
import warnings

import numpy as np
from safetensors.numpy import save_file

from convlib.passes.adapters import merge_adapters
from convlib.sources.folder import read_local
from convlib.sources.location import Location, open_adapter
from tests.support.oracles import need_module, need_transformers

PREFIX = "base_model.model."


def lora_pairs(shapes, rank=4, seed=1, dtype=np.float32, size=0.05):
    """PEFT's tensors for each projection among a model's shapes."""
    random = np.random.default_rng(seed)
    pairs = {}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            for role, factor in (("A", (rank, shape[1])), ("B", (shape[0], rank))):
                values = random.standard_normal(factor, np.float32) * size
                pairs[f"{PREFIX}{name.removesuffix('.weight')}.lora_{role}.weight"] = values.astype(dtype)
    return pairs


def save_adapter(folder, tensors, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 12, **config}))
    return folder


def merged(source, *adapters):
    return merge_adapters(read_local(source), [open_adapter(Location(adapter)) for adapter in adapters])


def pretend_to_train(model, folder, size=0.05, dtype=None, save=None, **options):
    """Wrap a transformers model with PEFT, move all that would be trained, and save. Returns the unmerged model."""
    torch, peft = need_module("torch"), need_module("peft")
    torch.manual_seed(len(folder.name))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 12, **options}))
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * size)
                parameter.copy_(parameter.to(dtype or parameter.dtype))
        if dtype:
            state = {name: value.to(dtype) for name, value in wrapped.state_dict().items()}
            save = {"state_dict": state}
        wrapped.save_pretrained(folder, **(save or {}))
    return wrapped.eval()


def load_pretrained(folder, kind="AutoModelForCausalLM"):
    """The model in float32, with every weight taken from the folder and none left over."""
    torch, transformers = need_module("torch"), need_transformers()
    model, found = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    return model


def logits(model, tokens=(3, 17, 250, 5, 99, 6, 7, 319, 42, 17)):
    torch = need_module("torch")
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]))[0].numpy()
