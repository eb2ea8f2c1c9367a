"""Small random models that see, saved by transformers; and what transformers itself makes of a chat with pictures."""

import io
import json
import re
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import torch
from PIL import Image
from rewriting import save_gguf
from safetensors.torch import load_file, save_file
from tiny_models import END, FAMILIES, SHAPE, randomize, save_tokenizer

from specgui.text.messages import Message
from specgui.text.pictures import Picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA_4 = {
    "type": "gemma4",
    "processor": "Gemma4",
    "marks": ("<|image|>", "<|image>", "<image|>"),
    "vision": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256},
    "preprocessing": {"patch_size": 4, "max_soft_tokens": 70},
}
# With the usual theta, the pairs that follow height and width would hardly turn in so small a grid.
_QUICK_AXES = {"rope_parameters": {"rope_theta": 3.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}}
_QWEN = {
    "processor": "Qwen2VL",
    "marks": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "vision": {"depth": 2, "num_heads": 2, "num_position_embeddings": 36, "out_hidden_size": 64}
    | {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4},
    "preprocessing": HALVES | {"patch_size": 4, "size": {"shortest_edge": 64 * 64, "longest_edge": 1280 * 64}},
}
SEEING = {
    "SmolVLM": {
        "type": "smolvlm",
        "text": {},
        "processor": "SmolVLM",
        "marks": ("<image>", "<fake_token_around_image>", "<global-img>", *TILES),
        "vision": TOWER | {"image_size": 24},
        "whole": {"scale_factor": 2},
        "preprocessing": HALVES | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    },
    "Gemma 3": {
        "type": "gemma3",
        "text": FAMILIES["Gemma 3"] | {"damping": 0.3},
        "processor": "Gemma3",
        "marks": ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "written": "<start_of_image>",
        "vision": TOWER | {"image_size": 48, "vision_use_head": False},
        "whole": {"mm_tokens_per_image": 36},  # more than its window
        "preprocessing": HALVES | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
    },
    "Gemma 4 E": _GEMMA_4
    | {"text": FAMILIES["Gemma 4 E"]}
    | {"vision": _GEMMA_4["vision"] | {"use_clipped_linears": True}},
    "Gemma 4 MoE": _GEMMA_4
    | {"text": FAMILIES["Gemma 4 MoE"] | {"use_bidirectional_attention": "vision"}}
    | {"vision": _GEMMA_4["vision"] | {"standardize": True}},
    "Qwen 3.5": _QWEN | {"type": "qwen3_5", "text": FAMILIES["Qwen 3.5"] | _QUICK_AXES},
    "Qwen 3.5 MoE": _QWEN | {"type": "qwen3_5_moe", "text": FAMILIES["Qwen 3.5 MoE"]},
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'WRITTEN' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def as_picture(image):
    image.save(saved := io.BytesIO(), "PNG")
    return Picture(saved.getvalue())


def noise(seed, width=80, height=56):
    patches = np.random.default_rng(seed).integers(0, 256, (7, 10, 3), np.uint8)
    return as_picture(Image.fromarray(patches).resize((width, height)))


def showing(*parts):
    return Message("user", parts)


def save_seeing(folder, name):
    from tokenizers import Tokenizer
    from transformers import AutoConfig, AutoModelForImageTextToText

    spec, text = SEEING[name], dict(SEEING[name]["text"])
    save_tokenizer(
        folder, template=TEMPLATE.replace("WRITTEN", spec.get("written", spec["marks"][0])), more_specials=spec["marks"]
    )
    family, damping = text.pop("family", "llama"), text.pop("damping", 1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    text |= {key: tokenizer.get_vocab_size() for key in SHAPE | text if key.startswith("vocab_size")}
    whole = {
        "text_config": SHAPE | text | {"model_type": family, "pad_token_id": 0},
        "vision_config": dict(spec["vision"]),
        "image_token_id": tokenizer.token_to_id(spec["marks"][0]),
        "tie_word_embeddings": text.get("tie_word_embeddings", family == "gemma4_text"),
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(spec["type"], **whole, **spec.get("whole", {}))
    )
    randomize(model, family, damping)
    for key, buffer in model.named_buffers():
        if key.endswith(("put_min", "put_max")):
            buffer.fill_(1.5 if key.endswith("max") else -1.5)
        elif ".std_" in key:
            buffer.uniform_(0.5, 1)
    model.save_pretrained(folder)
    if name == "Gemma 3":  # as the published files have it
        weights = load_file(file := folder / "model.safetensors")
        save_file(
            {key.replace("tower.", "tower.vision_model."): weights[key] for key in weights}, file, {"format": "pt"}
        )
    (folder / "preprocessor_config.json").write_text(json.dumps(spec["preprocessing"]))
    return folder


def their_inputs(folder, name, messages):
    """Most processors cannot be made without torchvision, for their videos. So their steps are called one by one."""
    import transformers

    spec, tokenizer = SEEING[name], transformers.TokenizersBackend.from_pretrained(folder)
    processor = getattr(transformers, f"{spec['processor']}ImageProcessorPil")(**spec["preprocessing"])
    pictures = [picture.image() for message in messages for picture in message.pictures]
    inputs = processor(
        [pictures] if name == "SmolVLM" else pictures,
        return_tensors="pt",
        **{"return_row_col_info": True} if name == "SmolVLM" else {},
    )
    row, first, second = spec["marks"][:3]
    spelling = SimpleNamespace(image_token=row, boi_token=first, eoi_token=second, image_processor=processor)
    vars(spelling).update(fake_image_token=first, global_image_token=second, image_seq_len=9)
    spelling.full_image_sequence = f"\n\n{first}{row * 36}{second}\n\n"
    speller = getattr(transformers, spec["processor"].replace("2VL", "3VL") + "Processor")
    marker = first if name == "Gemma 3" else row
    text, *later = tokenizer.apply_chat_template(as_parts(messages), add_generation_prompt=True, tokenize=False).split(
        marker
    )
    text += "".join(speller.replace_image_token(spelling, inputs, at) + after for at, after in enumerate(later))
    ids = tokenizer(text, return_tensors="pt", add_special_tokens=False).input_ids
    given = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
    return given | {"input_ids": ids}, tokenizer.convert_tokens_to_ids(row)


def as_parts(messages):
    def part(each):
        return {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each.image()}

    return [{"role": message.role, "content": list(map(part, message.parts))} for message in messages]


def their_logprobs(folder, name, messages, reply):
    """The prompt's ids, and the distribution at each token of a reply, from one pass with no cache."""
    from transformers import AutoModelForImageTextToText

    inputs, row = their_inputs(folder, name, messages)
    prompt = inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([prompt + reply[:-1]])
    if name != "SmolVLM":
        inputs["token_type_ids" if name == "Gemma 3" else "mm_token_type_ids"] = (inputs["input_ids"] == row).long()
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        return prompt, model(**inputs).logits[0, len(prompt) - 1 :].log_softmax(1).numpy()


def save_ggufs(source, folder, name, swapped=False):
    """The text half and its projector, by llama.cpp's conventions and the gguf package's own table of names."""
    raw, weights = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    in_tower = {key: weights.pop(key) for key in list(weights) if re.search("vision|visual|connector|projector", key)}
    shutil.copytree(source, text := folder / "text")
    (text / "config.json").write_text(json.dumps(raw["text_config"]))
    save_file(
        {re.sub(r"^(model\.)?(language|text)_model\.", r"\1", key): weights[key] for key in weights},
        text / "model.safetensors",
    )
    model = save_gguf(text, folder / "model.gguf")
    writer, vision = gguf.GGUFWriter(folder / "mmproj-model-F32.gguf", "clip"), TOWER | raw["vision_config"]
    kinds = {"smolvlm": "IDEFICS3", "gemma3": "GEMMA3", "gemma4": "GEMMA4V", "qwen3_5": "QWEN3VL"}
    writer.add_clip_projector_type(getattr(gguf.VisionProjectorType, kinds[raw["model_type"]]))
    writer.add_vision_projection_dim(raw["text_config"]["hidden_size"])
    writer.add_vision_image_size(vision.get("image_size", 24))
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean(HALVES["image_mean"])
    writer.add_vision_image_std(HALVES["image_std"])
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_spatial_merge_size(2)
    writer.add_vision_preproc_image_size(48)
    for key, weight in in_tower.items():
        for stored, tensor in _converted(key, weight):
            flip = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if swapped else {}
            writer.add_tensor(".".join(flip.get(part, part) for part in stored.split(".")), tensor.contiguous().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return model


def _converted(name, weight):
    name = name.replace("model.visual.", "visual.").replace("model.vision_tower.encoder.", "vision_model.model.")
    name = name.replace(".linear.weight", ".weight").replace("_weight", ".weight").replace("_table", "_table.weight")
    if name == "visual.patch_embed.proj.weight":
        return [("v.patch_embd.weight", weight[:, :, 0]), ("v.patch_embd.weight.1", weight[:, :, 1])]
    if merger := re.fullmatch(r"visual\.merger\.(\w+)\.(\w+)", name):
        return [
            ({"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[merger[1]] + f".{merger[2]}", weight)
        ]
    if "input_proj.weight" in name:
        weight = weight.reshape(len(weight), 4, 4, 3).permute(0, 3, 1, 2)
    suffixes = ".weight", ".bias", ".input_max", ".input_min", ".output_max", ".output_min"
    stored = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2).get_name(name, suffixes)
    return [(stored, torch.atleast_1d(weight) + ("soft_emb_norm" in name))]
