"""Records what transformers makes of the inputs in crates/text/src/tests/data, in expected.json there.

Usage: text_reference.py DATA, where DATA is the folder that PEWTER_TEST_DATA names.

Real vocabularies and templates are read from DATA, and only digests of the results are kept.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from gguf import GGUFReader
from transformers import AutoTokenizer, PreTrainedTokenizerFast

INPUTS = Path(__file__).resolve().parents[2] / "crates/text/src/tests/data"
TEMPLATES = [
    "HuggingFaceTB-SmolLM3-3B",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "Qwen-QwQ-32B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "google-gemma-2-2b-it",
    "google-gemma-4-31B-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "unsloth-mistral-Devstral-Small-2507",
]
# GGUF's token types.
UNKNOWN, CONTROL, USER_DEFINED = 2, 3, 4


def read(name: str) -> Any:
    return json.loads((INPUTS / name).read_text(encoding="utf-8"))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def digest_ids(ids: list[int]) -> str:
    return digest(str(ids))


def read_template(data: Path, name: str) -> str:
    """A real template, with the date replaced by its format so that the result stays the same."""
    source = (data / "vocab/templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return source.replace("strftime_now(", "(")


def build_tokenizer(data: Path, recipe: dict[str, Any], folder: Path) -> Any:
    """Fills a recipe's tokenizer.json with a GGUF's vocabulary, as the Rust tests do."""
    fields = GGUFReader(data / "vocab" / f"ggml-vocab-{recipe['vocabulary']}.gguf").fields
    tokens: list[str] = fields["tokenizer.ggml.tokens"].contents()
    types: list[int] = fields["tokenizer.ggml.token_type"].contents()
    vocab = {token: index for index, token in enumerate(tokens)}
    if "tokenizer.ggml.merges" in fields:
        merges = fields["tokenizer.ggml.merges"].contents()
    else:
        cuts = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
        merges = [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [
        {"id": index, "content": tokens[index], "special": kind != USER_DEFINED, **flags}
        for index, kind in enumerate(types)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    model = {**recipe["tokenizer"]["model"], "vocab": vocab, "merges": merges}
    whole = {**recipe["tokenizer"], "added_tokens": added, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "tokenizer_config.json").write_text(json.dumps(recipe["config"]))
    return AutoTokenizer.from_pretrained(folder)


def apply(tokenizer: Any, template: str | None, chat: dict[str, Any], tokenize: bool) -> Any:
    """The prompt, or None if the template fails on this conversation."""
    try:
        return tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools"),
            chat_template=template,
            add_generation_prompt=chat.get("add_generation_prompt", True),
            tokenize=tokenize,
            return_dict=False,
            **chat.get("chat_template_kwargs", {}),
        )
    except Exception:
        return None


def encodings(tokenizer: Any) -> dict[str, str]:
    """For each text: as plain text; with BOS and special tokens; and that decoded again."""
    texts = read("texts.json")
    plain = [tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]
    special = [tokenizer.encode(text, split_special_tokens=False) for text in texts]
    decoded = [tokenizer.decode(ids, skip_special_tokens=True) for ids in special]
    return {
        "plain": " ".join(map(digest_ids, plain)),
        "special": " ".join(map(digest_ids, special)),
        "decoded": " ".join(map(digest, decoded)),
    }


def prompts(tokenizer: Any, template: str | None, tokenize: bool) -> str:
    results = [apply(tokenizer, template, chat, tokenize) for chat in read("chats.json").values()]
    return " ".join("error" if result is None else digest(str(result)) for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--all-templates", action="store_true", help="record every template in DATA")
    arguments = parser.parse_args()
    data: Path = arguments.data

    # AutoTokenizer would swap in GPT-2's pre-tokenizer, losing the digit split that the model was trained
    # with and that its tokenizer.json and GGUF files have.
    smollm2 = PreTrainedTokenizerFast.from_pretrained(data / "smollm2")
    tokenizers = {"smollm2": {**encodings(smollm2), "chats": prompts(smollm2, None, True)}}
    smolvlm = PreTrainedTokenizerFast.from_pretrained(data / "smolvlm")
    template = json.loads((data / "smolvlm/chat_template.json").read_text())["chat_template"]
    tokenizers["smolvlm"] = {**encodings(smolvlm), "chats": prompts(smolvlm, template, True)}
    for name, recipe in read("tokenizers.json").items():
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = build_tokenizer(data, recipe, Path(folder))
        tokenizers[name] = encodings(tokenizer)
        if "template" in recipe:
            tokenizers[name]["chats"] = prompts(tokenizer, read_template(data, recipe["template"]), True)

    every = sorted(path.stem for path in (data / "vocab/templates").glob("*.jinja"))
    chat = read("chats.json")["tools"]
    expected = {
        "tokenizers": tokenizers,
        "templates": {
            name: prompts(smollm2, read_template(data, name), False)
            for name in (every if arguments.all_templates else TEMPLATES)
        },
        "snippets": {
            name: apply(smollm2, source, chat, False) for name, source in read("snippets.json").items()
        },
    }
    (INPUTS / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    main()
