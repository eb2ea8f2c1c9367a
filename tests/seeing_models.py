"""Small random models that see, saved by transformers; and what transformers itself makes of a chat with pictures."""

import io
import json
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from tiny_models import END, FAMILIES, SHAPE, randomize, save_tokenizer

from specgui.text.messages import Message
from specgui.text.pictures import Picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCABULARY = 352
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_GEMMA_4 = {
    "type": "gemma4",
    "processor": "Gemma4",
    "marks": ("<|image|>", "<|image>", "<image|>"),
    "vision": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128},
    "preprocessing": {"patch_size": 4, "max_soft_tokens": 70},
}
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
    | {"text": FAMILIES["Gemma 4 E"] | {"vocab_size_per_layer_input": VOCABULARY}}
    | {"vision": _GEMMA_4["vision"] | {"use_clipped_linears": True}},
    "Gemma 4 MoE": _GEMMA_4
    | {"text": FAMILIES["Gemma 4 MoE"] | {"use_bidirectional_attention": "vision"}}
    | {"vision": _GEMMA_4["vision"] | {"standardize": True}},
    "Qwen 3.5": _QWEN | {"type": "qwen3_5", "text": FAMILIES["Qwen 3.5"]},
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
    whole = {
        "text_config": SHAPE | text | {"model_type": family, "vocab_size": VOCABULARY, "pad_token_id": 0},
        "vision_config": dict(spec["vision"]),
        "image_token_id": Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id(spec["marks"][0]),
        "tie_word_embeddings": text.get("tie_word_embeddings", family == "gemma4_text"),
        "eos_token_id": END,
    }
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(spec["type"], **whole, **spec.get("whole", {}))
    )
    randomize(model, family, damping)
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.fill_(1.5 if name.endswith("max") else -1.5)
        elif ".std_" in name:
            buffer.uniform_(0.5, 1)
    model.save_pretrained(folder)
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
