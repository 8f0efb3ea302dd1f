"""Downloads a real model, and makes tiny random ones for tests that need many."""

import json
from itertools import pairwise

from filelock import FileLock

from serve.weights.fetch import pull

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TOOL_TEMPLATE = (  # in the format of Hermes and Qwen
    "{% if tools %}<s>tools\n{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{{ messages[-1].content[-1:] }}{% endif %}"
)


def download_real(parent):
    folder = parent / "smollm2"
    with FileLock(parent / "smollm2.lock", timeout=600):  # workers may ask at the same time
        if not (folder / "vocab.json").exists():  # the last file to be moved into place
            pull(f"hf://{REAL}", folder, lambda done, total: None)
    return folder


def byte_tokenizer(chat=True):
    """Makes a tokenizer with one token for each byte, which splits every character past ASCII."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer


def save_tiny(folder, architecture="llama", chat=True, seed=0, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": 258,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
        "initializer_range": 0.2,  # so that the best token is well ahead of the next
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **sizes | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer(chat).save_pretrained(folder)
    return folder


def save_scripted(folder, scripts):
    """Saves a Llama that takes tools, and whose next token depends only on the last.

    `scripts` maps the last character of a chat to the pieces of the answer. Each piece becomes a
    token, so none may occur twice.
    """
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.add_tokens(["<tool_call>"], special_tokens=True)
    tokenizer.add_tokens([piece for pieces in scripts.values() for piece in pieces])
    save_tiny(folder, vocab_size=len(tokenizer), max_position_embeddings=65536)
    network = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        for layer in network.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        embeddings, head = network.model.embed_tokens.weight, network.lm_head.weight
        head.zero_()
        for start, pieces in scripts.items():
            for token, following in pairwise(
                tokenizer.convert_tokens_to_ids([start, *pieces, "</s>"])
            ):
                head[following] += 10 * embeddings[token] / embeddings[token].norm()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_encoder(folder, architecture="bert", modules=None, **settings):
    """Saves a tiny encoder. `modules` maps each sentence-transformers stage to its config."""
    import torch
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    sizes |= {"vocab_size": 258, "num_hidden_layers": 2, "max_position_embeddings": 64}
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, initializer_range=0.2, **sizes | settings)
    AutoModel.from_config(config, add_pooling_layer=False).save_pretrained(folder)
    byte_tokenizer(chat=False).save_pretrained(folder)
    if modules:
        for name, module_config in modules.items():
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps(module_config))
        listed = [{"path": n, "type": f"sentence_transformers.models.{n}"} for n in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def save_adapter(folder, seed):
    """Saves a LoRA adapter in PEFT's format, strong enough to change the tiny Llama's answers."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    stem = "base_model.model.model.layers.0.self_attn.o_proj"
    tensors = {"lora_A": torch.randn(8, 64), "lora_B": torch.randn(64, 8)}
    folder.mkdir()
    save_file(
        {f"{stem}.{k}.weight": v for k, v in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_gguf(path, folder):
    """Writes the tiny Llama in `folder` as one GGUF file, with its matrices in Q8_0."""
    import gguf
    from safetensors.numpy import load_file

    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("tiny")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    tokens[-1] = tokens[-2] * 2  # the format needs at least one merge
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * 256)
    writer.add_token_merges([f"{tokens[-2]} {tokens[-2]}"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(CHAT_TEMPLATE)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):  # GGUF interleaves the halves that RoPE pairs
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if tensor.ndim == 2 else "F32"]
        stored_name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(stored_name, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
