#!/usr/bin/env python3
"""Write the tokens that transformers draws greedily from real models, computed in f32.

    oracle_greedy.py smollm2 FOLDER Q4_K_M.gguf >tests/fixtures/smollm2-greedy.json
    oracle_greedy.py smollm3 FOLDER >tests/fixtures/smollm3-greedy.json
    oracle_greedy.py granite FOLDER >tests/fixtures/granite-greedy.json

FOLDER is SmolLM2-135M-Instruct, SmolLM3-3B or granite-3.1-1b-a400m-instruct as published, and the GGUF is
what scripts/test makes of the first. `margins` has how far each drawn token's logit is above the next one's,
which tells a near tie from a fault.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
# Each with whether the model reasons. Its template writes today's date, so that is pinned.
SMOLLM3_QUESTIONS = {"Why is the sky blue?": False, "What is 17 times 23?": True}
SMOLLM3_DATE = "08 July 2025"
# Granite's own system message has today's date.
GRANITE_SYSTEM = "You are a helpful assistant."
GRANITE_QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a string."]


def reply(model: Any, tokenizer: Any, prompt: torch.Tensor, max_tokens: int) -> dict[str, Any]:
    drawn = model.generate(
        prompt, do_sample=False, max_new_tokens=max_tokens, output_logits=True, return_dict_in_generate=True
    )
    tokens = drawn.sequences[0, prompt.shape[1] :].tolist()
    logits = torch.cat(drawn.logits)
    best = logits.topk(2).values
    return {
        "text": tokenizer.decode(tokens),
        "tokens": tokens,
        "logprobs": [round(value, 4) for value in logits.log_softmax(-1).amax(-1).tolist()],
        "margins": [round(value, 4) for value in (best[:, 0] - best[:, 1]).tolist()],
    }


def encode(tokenizer: Any, chat: list[dict[str, str]], **variables: Any) -> torch.Tensor:
    encoded = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", **variables
    )
    prompt: torch.Tensor = encoded["input_ids"]
    return prompt


def load(folder: Path, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def smollm2(tokenizer: Any, folder: Path, gguf: Path) -> dict[str, Any]:
    prompt = encode(tokenizer, CHAT)
    models = {"bf16": load(folder), "q4_k_m": load(gguf.parent, gguf_file=gguf.name)}
    replies = {name: reply(model, tokenizer, prompt, 128) for name, model in models.items()}
    return {"prompt": prompt[0].tolist()} | replies


def smollm3(tokenizer: Any, folder: Path) -> dict[str, Any]:
    today = 'strftime_now("%d %B %Y")'
    tokenizer.chat_template = tokenizer.chat_template.replace(today, json.dumps(SMOLLM3_DATE))
    model, cases = load(folder), []
    model.generation_config.use_cache = True
    for question, thinks in SMOLLM3_QUESTIONS.items():
        chat = [{"role": "user", "content": question}]
        prompt = encode(tokenizer, chat, enable_thinking=thinks)
        case = {"question": question, "thinks": thinks, "prompt": prompt[0].tolist()}
        cases.append(case | reply(model, tokenizer, prompt, 32))
    return {"date": SMOLLM3_DATE, "cases": cases}


def granite(tokenizer: Any, folder: Path) -> dict[str, Any]:
    model, cases = load(folder), []
    for question in GRANITE_QUESTIONS:
        chat = [{"role": "system", "content": GRANITE_SYSTEM}, {"role": "user", "content": question}]
        prompt = encode(tokenizer, chat)
        cases.append(
            {"question": question, "prompt": prompt[0].tolist()} | reply(model, tokenizer, prompt, 32)
        )
    return {"system": GRANITE_SYSTEM, "cases": cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["smollm2", "smollm3", "granite"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("gguf", type=Path, nargs="?")
    arguments = parser.parse_args()
    if (arguments.model == "smollm2") != (arguments.gguf is not None):
        parser.error("smollm2 takes a GGUF, and the others none")

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.folder)
    entries: dict[str, Any] = {"transformers": transformers.__version__}
    if arguments.model == "smollm2":
        entries |= smollm2(tokenizer, arguments.folder, arguments.gguf)
    else:
        entries |= (smollm3 if arguments.model == "smollm3" else granite)(tokenizer, arguments.folder)
    print("{\n" + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in entries.items()) + "\n}")


if __name__ == "__main__":
    main()
