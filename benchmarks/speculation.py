#!/usr/bin/env python3
"""Times speculation against plain decoding on several kinds of work, as `specgui bench` does."""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import specgui
from specgui.bench import prompts, runs
from specgui.model import catalog, hub
from specgui.system.progress import report_nothing
from specgui.text.messages import Message

# Model-written. The draft knows almost no Chinese.
CHINESE = """
用中文介绍一下茶的历史。 请解释潮汐是怎样形成的。 写一段关于冬天的散文。 怎样做一碗好吃的面条？
请给初学者讲讲围棋的规则。 为什么树叶到秋天会变黄？ 写一封感谢老师的信。 帮我安排两天的杭州之旅。
比较一下火车和飞机的优缺点。 讲一个关于狐狸的寓言故事。 怎样养成早睡的习惯？ 请说明什么是通货膨胀。
""".split()
POEMS = 20  # a few percent show only over many replies


def compare(name: str, generator: specgui.Generator, chats: list[prompts.Chat], **settings: object) -> None:
    chosen = specgui.Settings.parse({"temperature": 0, "max_tokens": 128, "seed": 0} | settings)
    done = runs.compare_speculation(generator, None, chats, chosen, 1, report_nothing)
    assert [run.texts for run in done[runs.SPECULATIVE]] == [run.texts for run in done[runs.TARGET]], "replies differed"
    fast, plain = (runs.summarize(done[mode])["tokens_per_second"] for mode in (runs.SPECULATIVE, runs.TARGET))
    print(f"{name}, with speculation and without: {fast:.1f} and {plain:.1f} tokens/s, {fast / plain:.2f}×")


def without_thinking(chats: list[prompts.Chat]) -> list[prompts.Chat]:
    return [[Message.of("system", "/no_think"), *chat] for chat in chats]


def scramble_draft(folder: Path) -> None:
    """The default draft's shape, with random weights."""
    shutil.copytree(hub.find_model(catalog.SMOLLM2_DRAFT, report_nothing).folder, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    weights = load_file(folder / "model.safetensors")
    save_file({name: 0.02 * torch.randn_like(weight) for name, weight in weights.items()}, folder / "model.safetensors")


def main() -> None:
    chats, renaming = map(prompts.read_chats, (prompts.BUILT_IN, prompts.BUILT_IN.with_name("rename.jsonl")))
    with specgui.load() as generator:
        compare("Greedy chat", generator, chats)
        compare("Chat at temperature 0.8", generator, chats, temperature=0.8, max_tokens=96)
        compare("Renaming a variable in 40 lines", generator, renaming, max_tokens=500)
    with tempfile.TemporaryDirectory() as folder:
        scramble_draft(Path(folder))
        with specgui.load(draft=folder) as generator:  # and little for lookup to find
            poem = [prompts.asking("Write a surreal poem, never using a word twice.")] * POEMS
            compare("A useless draft", generator, poem, temperature=1, repetition_penalty=2, ban_eos_token=True)
    with specgui.load(catalog.SMOLLM3) as generator:
        compare("SmolLM3, greedy chat", generator, without_thinking(chats), max_tokens=96)
        compare("SmolLM3 at temperature 0.7", generator, without_thinking(chats[::2]), temperature=0.7, max_tokens=96)
        compare("SmolLM3, thinking", generator, chats[1::2], max_tokens=96)
        compare("SmolLM3 in Chinese", generator, without_thinking(list(map(prompts.asking, CHINESE))), max_tokens=96)


if __name__ == "__main__":
    main()
