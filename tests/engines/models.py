"""Checkpoints for the neural drafters and recurrent models, which both engines load alike."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.engines.server import model_folder

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
"""The test model, which has the same tokenizer, drafts for it."""

LFM2 = {
    "layer_types": ["conv", "full_attention"],
    "block_auto_adjust_ff_dim": False,
    "block_dim": 64,
    "conv_dim": 64,
}

_HEAD_VOCAB = 4096
# Large weights make each token depend on the state, so that a wrong one shows.
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}


def eagle3_head(folder):
    """A random head for the test model. As in real ones, its vocabulary is smaller."""
    config = _test_model_config() | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": _HEAD_VOCAB,
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
    }
    hidden = config["hidden_size"]
    shapes = {f"midlayer.{name}": shape for name, shape in _layer(config, 2 * hidden).items()}
    shapes |= {
        "midlayer.hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "fc.weight": (hidden, 3 * hidden),
        "lm_head.weight": (_HEAD_VOCAB, hidden),
    }
    return _save(folder, config, _random(shapes) | {"d2t": torch.full((_HEAD_VOCAB,), 100)})


def model_with_mtp(folder):
    """The test model in MiMo's format, with a random MTP layer. Its output stays the same."""
    config = _test_model_config() | {
        "architectures": ["MiMoForCausalLM"],
        "model_type": "qwen2",
        "num_nextn_predict_layers": 1,
        "tie_word_embeddings": False,
    }
    hidden = config["hidden_size"]
    shapes = _layer(config, hidden) | {"input_proj.weight": (hidden, 2 * hidden)}
    shapes |= {f"{name}_layernorm.weight": (hidden,) for name in ("token", "hidden", "final")}
    weights = load_file(Path(model_folder()) / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights |= _random({f"model.mtp_layers.0.{name}": shape for name, shape in shapes.items()})
    for name, weight in list(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name.replace("weight", "bias")] = weight.new_zeros(len(weight))
    return _save(folder, config, weights)


def model_for_two_ranks(folder):
    """The test model with a fourth group of heads, all zeros. Its output stays the same."""
    config = _test_model_config() | {"head_dim": 64, "num_attention_heads": 12}
    weights = load_file(Path(model_folder()) / "model.safetensors")
    for name, weight in weights.items():
        if ".self_attn." in name:
            axis = int(name.endswith("o_proj.weight"))
            zeros = torch.zeros_like(weight.narrow(axis, 0, weight.shape[axis] // 3))
            weights[name] = torch.cat((weight, zeros), axis)
    return _save(folder, config | {"num_key_value_heads": 4}, weights)


def random_model(folder, model_type, **sizes):
    """A tiny model with the test model's vocabulary."""
    from transformers import AutoConfig, AutoModelForCausalLM

    shared = {key: _test_model_config()[key] for key in ("vocab_size", "eos_token_id")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shared, **_TINY, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def plain_tokens(folder, prompt, count):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def flawed(tokens):
    """A prediction whose drafts are accepted in runs, and rejected between them."""
    return [7 if place % 13 == 12 else token for place, token in enumerate(tokens)]


def _test_model_config():
    return json.loads((Path(model_folder()) / "config.json").read_text())


def _layer(config, attention_inputs):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden * config["num_key_value_heads"] // config["num_attention_heads"]
    return {
        "self_attn.q_proj.weight": (hidden, attention_inputs),
        "self_attn.k_proj.weight": (keys, attention_inputs),
        "self_attn.v_proj.weight": (keys, attention_inputs),
        "self_attn.o_proj.weight": (hidden, hidden),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }


def _random(shapes):
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) / 20 if shape[1:] else torch.ones(shape)
        for name, shape in shapes.items()
    }


def _save(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder
