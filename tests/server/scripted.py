"""A tiny Llama whose weights are set so that it writes given pieces, one token each."""

import json
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

WIDTH, HEAD = 96, 32
# The dimensions say which piece a token is, then which cue it is, and then which cue has been seen.
MAX_CUES = 12
IS_CUE, SAW_CUE = WIDTH - 2 * MAX_CUES, WIDTH - MAX_CUES
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")

SHOWN = [*range(33, 127), *range(161, 173), *range(174, 256)]
# How byte-level BPE spells each byte.
LETTERS = {byte: chr(byte) for byte in SHOWN} | {
    byte: chr(256 + number) for number, byte in enumerate(sorted(set(range(256)) - set(SHOWN)))
}

# Its rows and columns, and the entries that are not zero.
Matrix = tuple[int, int, dict[tuple[int, int], float]]


def calling(name: str, /, **arguments: str) -> list[str]:
    """A thought and a call, in Qwen3.5's form."""
    parameters = [f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()]
    opening = [f"I will use {name}.", "</think>", "<tool_call>", f"\n<function={name}>\n"]
    return [*opening, *parameters, "</function>\n", "</tool_call>"]


def answering(text: str) -> list[str]:
    return [f"I will say: {text}", "</think>", f"\n\n{text}"]


def build(
    folder: Path,
    says: Sequence[str],
    cues: Mapping[str, Sequence[str]] = {},
    *,
    added: Sequence[str] = TAGS,
    control: Sequence[str] = ("<|im_start|>",),
    bos: str = "<|endoftext|>",
    eos: str = "<|im_end|>",
    bpe: Path | None = None,
) -> Path:
    """The model `says` its pieces, or those of the last of the `cues` that its prompt holds.

    Each byte of a prompt is a token, unless `bpe` names a tokenizer.json to take merges from.
    """
    control = list(dict.fromkeys([bos, eos, *control]))
    added = [*control, *added, *cues]
    scripts = [says, *cues.values()]
    pieces = list(dict.fromkeys(piece for script in scripts for piece in script))
    assert all(len(set(script)) == len(script) for script in scripts), "a script's pieces must differ"
    assert len(pieces) < IS_CUE and len(cues) <= MAX_CUES

    def spell(piece: str) -> str:
        return piece if piece in added else "".join(LETTERS[byte] for byte in piece.encode())

    model = json.loads(bpe.read_text())["model"] if bpe else {"vocab": {}, "merges": []}
    plain = dict.fromkeys([*model["vocab"], *LETTERS.values(), *map(spell, pieces)])
    ids = {token: id for id, token in enumerate([*(it for it in plain if it not in added), *added])}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files: dict[str, Any] = {
        "tokenizer.json": {
            "added_tokens": [
                {"id": ids[it], "content": it, "special": it in control, **flags} for it in added
            ],
            "pre_tokenizer": level,
            "decoder": level,
            "model": {
                "type": "BPE",
                "vocab": {token: id for token, id in ids.items() if token not in added},
                "merges": model["merges"],
            },
        },
        "tokenizer_config.json": {"bos_token": bos, "eos_token": eos},
        "config.json": {
            "model_type": "llama",
            "vocab_size": len(ids),
            "hidden_size": WIDTH,
            "intermediate_size": HEAD,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "head_dim": HEAD,
            "max_position_embeddings": 1 << 18,
            # So large that the head's last dimension does not turn, and a cue counts wherever it is.
            "rope_theta": 1e12,
            "tie_word_embeddings": False,
            "eos_token_id": ids[eos],
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))

    state = {piece: number for number, piece in enumerate(pieces, 1)}
    marked = {ids[spell(piece)]: number for piece, number in state.items()}
    marked |= {ids[cue]: IS_CUE + number for number, cue in enumerate(cues)}
    head: dict[tuple[int, int], float] = {}
    for number, script in reversed(list(enumerate(scripts))):
        states = [0, *(state[piece] for piece in script)]
        for place, token in enumerate(ids[spell(piece)] for piece in [*script, eos]):
            head[token, states[place]] = 16 if number else 20
            if place:
                # If the server forbids a piece, the model skips it.
                head.setdefault((token, states[place - 1]), 10)
            if number:
                head[token, SAW_CUE + number - 1] = 8
    each_cue, layer = range(len(cues)), "model.layers.0"
    matrices: dict[str, Matrix] = {
        "model.embed_tokens": (len(ids), WIDTH, {(id, marked.get(id, 0)): 1 for id in ids.values()}),
        "lm_head": (len(ids), WIDTH, head),
        f"{layer}.self_attn.q_proj": (HEAD, WIDTH, {(HEAD - 1, at): 1 for at in range(SAW_CUE)}),
        f"{layer}.self_attn.k_proj": (HEAD, WIDTH, {(HEAD - 1, IS_CUE + it): 2 + 2 * it for it in each_cue}),
        f"{layer}.self_attn.v_proj": (HEAD, WIDTH, {(it, IS_CUE + it): 1 for it in each_cue}),
        f"{layer}.self_attn.o_proj": (WIDTH, HEAD, {(SAW_CUE + it, it): WIDTH**-0.5 for it in each_cue}),
        f"{layer}.mlp.gate_proj": (HEAD, WIDTH, {}),
        f"{layer}.mlp.up_proj": (HEAD, WIDTH, {}),
        f"{layer}.mlp.down_proj": (WIDTH, HEAD, {}),
    }
    for norm in ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]:
        matrices[norm] = (1, WIDTH, {(0, at): 1 for at in range(WIDTH)})
    write_safetensors(folder / "model.safetensors", matrices)
    return folder


def write_safetensors(path: Path, matrices: Mapping[str, Matrix]) -> None:
    header, data = {}, bytearray()
    for name, (rows, columns, entries) in matrices.items():
        start = len(data)
        data += bytes(4 * rows * columns)
        for (row, column), value in entries.items():
            struct.pack_into("<f", data, start + 4 * (row * columns + column), value)
        shape = [rows, columns] if rows > 1 else [columns]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
