#!/usr/bin/env python3
"""Compare token ids with llama-tokenize's and tiktoken's, on vocabularies that are published as ranks.

    compare_vocabularies.py PEWTER LLAMA_TOKENIZE --o200k FILE --tekken FILE TEXT...

gpt-oss has o200k_base.tiktoken, which is in the crate tiktoken-rs. Mistral 3 and Nemotron 3 have Tekken,
which is tekken_240911.json in the package mistral-common. Each becomes a GGUF without tensors.
"""

import argparse
import base64
import json
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import gguf
import tiktoken
from tiktoken_ext import openai_public
from transformers.convert_slow_tokenizer import bytes_to_unicode

Ranks = dict[bytes, int]


def write_vocabulary(path: Path, ranks: Ranks, pre: str) -> None:
    letters = bytes_to_unicode()
    spelled = {token: "".join(letters[byte] for byte in token) for token in ranks}
    cuts = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    pairs = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    pairs.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([*spelled.values(), "<|endoftext|>"])
    writer.add_token_merges([f"{spelled[left]} {spelled[right]}" for left, right in pairs])
    writer.add_bos_token_id(len(ranks))
    writer.add_eos_token_id(len(ranks))
    writer.add_add_bos_token(False)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def o200k(file: Path) -> tuple[Ranks, str]:
    lines = (line.split() for line in file.read_text().splitlines())
    with mock.patch.object(openai_public, "load_tiktoken_bpe"):
        pattern = openai_public.o200k_base()["pat_str"]
    return {base64.b64decode(token): int(rank) for token, rank in lines}, pattern


def tekken(file: Path) -> tuple[Ranks, str]:
    whole = json.loads(file.read_text())
    count = whole["config"]["default_vocab_size"] - whole["config"]["default_num_special_tokens"]
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in whole["vocab"][:count]}
    return ranks, whole["config"]["pattern"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pewter")
    parser.add_argument("llama_tokenize")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--o200k", type=Path, required=True)
    parser.add_argument("--tekken", type=Path, required=True)
    arguments = parser.parse_args()

    differs = False
    for pre, (ranks, pattern) in {
        "gpt-4o": o200k(arguments.o200k),
        "tekken": tekken(arguments.tekken),
    }.items():
        encoding = tiktoken.Encoding(pre, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        with tempfile.TemporaryDirectory() as folder:
            write_vocabulary(model := Path(folder, "vocabulary.gguf"), ranks, pre)
            for text in arguments.texts:
                commands = (
                    [arguments.pewter, "tokenize"],
                    [arguments.llama_tokenize, "--ids", "--no-escape", "--log-disable"],
                )
                ours, theirs = (
                    json.loads(subprocess.check_output([*command, "-m", model, "-f", text]))
                    for command in commands
                )
                equal = [ours == theirs, ours == encoding.encode(text.read_bytes().decode())]
                print(f"{pre}, {text}: {len(ours)} tokens; as llama.cpp: {equal[0]}; as tiktoken: {equal[1]}")
                differs |= not equal[1]  # llama.cpp knows the case of ASCII letters only.
    raise SystemExit(differs)


if __name__ == "__main__":
    main()
