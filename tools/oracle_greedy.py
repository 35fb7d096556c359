#!/usr/bin/env python3
"""Write the tokens that transformers draws greedily from SmolLM2-135M-Instruct, computed in f32.

    oracle_greedy.py FOLDER Q4_K_M.gguf >tests/fixtures/smollm2-greedy.json

FOLDER is the model as published, and the GGUF is the one that scripts/test makes of it. `margins` has how far
each drawn token's logit is above the next one's, which tells a near tie from a fault.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
MAX_TOKENS = 128


def reply(model: Any, tokenizer: Any, prompt: torch.Tensor) -> dict[str, Any]:
    drawn = model.generate(
        prompt, do_sample=False, max_new_tokens=MAX_TOKENS, output_logits=True, return_dict_in_generate=True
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("gguf", type=Path)
    arguments = parser.parse_args()

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {
        "bf16": load(arguments.folder, dtype=torch.float32),
        "q4_k_m": load(arguments.gguf.parent, gguf_file=arguments.gguf.name, dtype=torch.float32),
    }
    entries = {"transformers": transformers.__version__, "prompt": prompt[0].tolist()}
    entries |= {name: reply(model, tokenizer, prompt) for name, model in models.items()}
    print("{\n" + ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in entries.items()) + "\n}")


if __name__ == "__main__":
    main()
