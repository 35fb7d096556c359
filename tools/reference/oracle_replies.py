#!/usr/bin/env python3
"""Record transformers' greedy replies to conversations with pictures and sound.

    oracle_replies.py FIXTURES

It reads the checkpoints of oracle_multimodal.py, and writes files and replies.json to FIXTURES/attachments.
"""

import argparse
import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from oracle import Json
from oracle_multimodal import load_model
from PIL import Image
from recipes import editing

RATE = 16_000
TOKENS = 6
# A reply ends before a token that leads by under this share of the logits' spread: rounding could flip it.
MIN_LEAD = 0.04
QUESTION = "What is this?"
# Each is one message of the user. The same files in another order must get another reply.
CASES = {
    "qwen3_5": [[], ["rings.png", "stripes.png"], ["stripes.png", "rings.png"]],
    "gemma4": [[], ["rings.png", "chirp.wav"], ["chirp.wav", "rings.png"]],
}


def write_files(folder: Path) -> None:
    y, x = np.mgrid[:64, :96]
    rings = np.stack([np.hypot(x - 40, y - 30) // 8 * 60 % 256, x // 8 * 20, y // 8 * 30], axis=-1)
    stripes = np.stack([(x + y) // 12 % 2 * 255, y // 16 * 80, 255 - x // 16 * 50], axis=-1).transpose(
        1, 0, 2
    )
    for name, pixels in (("rings", rings), ("stripes", stripes)):
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{name}.png")
    time = np.arange(RATE // 2) / RATE
    noise = np.random.default_rng(0).normal(0, 300, len(time))
    with wave.open(str(folder / "chirp.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(
            (9000 * np.sin(2 * np.pi * (200 + 3000 * time) * time) + noise).astype("<i2").tobytes()
        )


def part(path: Path) -> Json:
    if path.suffix == ".png":
        return {"type": "image", "image": Image.open(path)}
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
    return {"type": "audio", "audio": samples.astype(np.float32) / 32768}


def reply(model: Any, processor: Any, files: list[Path], question: str) -> Json:
    messages = [{"role": "user", "content": [*map(part, files), {"type": "text", "text": question}]}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs, max_new_tokens=TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = []
    for (logits,) in output.logits:
        (best, second), (token, _) = logits.topk(2)
        if best - second < MIN_LEAD * logits.std() or int(token) in processor.tokenizer.added_tokens_decoder:
            break
        tokens.append(int(token))
    return {
        "files": [file.name for file in files],
        "question": question,
        "prompt_tokens": inputs["input_ids"].shape[1],
        "tokens": tokens,
    }


def replies(checkpoint: Path, folder: Path) -> list[Json]:
    """Tries questions until each reply is firm, and none starts as another does."""
    loaders: Any = transformers
    model, processor = load_model(checkpoint), loaders.AutoProcessor.from_pretrained(checkpoint)
    for number in range(1, 100):
        question = f"{QUESTION} ({number})"
        found = [
            reply(model, processor, [folder / n for n in names], question) for names in CASES[checkpoint.name]
        ]
        shortest = min(len(case["tokens"]) for case in found)
        if shortest >= 3 and len({tuple(case["tokens"][:shortest]) for case in found}) == len(found):
            return found
    raise RuntimeError(f"no question tells the cases of {checkpoint} apart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    torch.set_grad_enabled(False)
    with editing(parser.parse_args().fixtures) as fixtures:
        folder = fixtures / "attachments"
        folder.mkdir(exist_ok=True)
        write_files(folder)
        cases = [{"model": name, **case} for name in CASES for case in replies(fixtures / name, folder)]
        (folder / "replies.json").write_text("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n")


if __name__ == "__main__":
    main()
