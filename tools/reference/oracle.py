#!/usr/bin/env python3
"""Build the model fixtures: small random checkpoints, and what transformers computes from them in f32.

    oracle.py OUT --llama-source DIR --llama-bin DIR --smollm2 DIR

OUT/llama, qwen2, qwen3      checkpoints in the published layout, with a tokenizer and a chat template
OUT/variants/NAME            config.json for one of those; changes.safetensors adds or replaces tensors
OUT/gguf                     files written by llama.cpp's converter, quantiser and splitter
OUT/logits/NAME.safetensors  tokens [n] and logits [n, vocabulary], or only the logits of `columns`
OUT/embedding                a model laid out as Qwen3-Embedding is; OUT/gguf has it too
OUT/embeddings.json          texts, and their pooled vectors from that model and from OUT/llama
OUT/rope.json                RoPE frequencies at the settings of full-size models

Files with weights are written as recipes; see recipes.py.
"""

import argparse
import copy
import json
import math
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from recipes import editing, refill_gguf, seeded
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor

Json = dict[str, Any]
Tensors = dict[str, Tensor]

VOCABULARY = 323  # Odd, so that kernels meet a partial tile.
TOKEN_COUNT = 70  # More than one page of the KV cache.
KEPT_LOGITS = 40  # A token keeps this many where another reference has all that the same head gives.
MIN_EFFECT = 0.06  # Three times the tests' limit: how far a variant's logits must be from all others.

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TRAINING_TEXT = (
    "Pewter is a soft metal, mostly tin, with a little copper and antimony to harden it. The smith melts "
    "it in an iron pot and pours it into a mould, then turns the plate on a lathe until it shines. The "
    "user asks why the sky is blue, and the assistant answers that the air scatters the short waves of "
    "light more than the long ones. The system listens to the user and then to the assistant."
)
SMOLLM2_CHAT = [
    {"role": "user", "content": "Why is the sky blue?"},
    {
        "role": "assistant",
        "content": "Air scatters the short, blue waves of sunlight far more than the long, red ones, so blue "
        "light reaches our eyes from every part of the sky.",
    },
]

# A kernel is compiled for each shape of a weight, so every family has these sizes unless it says why not.
WIDTHS: Json = {"hidden_size": 96, "intermediate_size": 160}

# Written as model makers publish them. Head sizes are real, so the kernels are those that users run.
DECODER: Json = {
    "vocab_size": VOCABULARY,
    **WIDTHS,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
BASES: dict[str, Json] = {
    "llama": DECODER
    | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_theta": 5e5,
        # So short an original context has frequencies in all three bands within TOKEN_COUNT positions.
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 48,
        },
    },
    "qwen2": DECODER
    | {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "hidden_size": 128,  # Its heads are an equal share of this, and MLX's usual groups divide it.
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 24,  # Published configs name a window and switch it off.
        "use_sliding_window": False,
        "max_window_layers": 1,
    },
    "qwen3": DECODER
    | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 128, "rope_scaling": None},
}


@dataclass
class Variant:
    """A base's weights under other settings. Tensors that it lacks are drawn, and `gains` scale others."""

    base: str
    settings: Json = field(default_factory=dict)
    gains: dict[str, float] = field(default_factory=dict)


YARN: Json = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama-plain": Variant("llama", {"rope_scaling": None}),
    "llama-linear": Variant("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-biases": Variant(
        "llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}}
    ),
    # The gated activations and the residual reach millions, while every weight still fits f16.
    "llama-large": Variant(
        "llama",
        gains={
            "model.layers.0.post_attention_layernorm.weight": 1024,
            "model.layers.1.post_attention_layernorm.weight": 1024,
            "model.layers.1.self_attn.v_proj.weight": 512,
            "model.layers.1.self_attn.o_proj.weight": 4096,
        },
    ),
    "mistral": Variant(
        "llama",
        {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "sliding_window": 24,
            "rope_scaling": None,
        },
    ),
    "qwen2-window": Variant("qwen2", {"use_sliding_window": True}),
    "qwen3-yarn": Variant("qwen3", {"rope_scaling": YARN, "max_position_embeddings": 128}),
    "qwen3-yarn-tuned": Variant(
        "qwen3",
        {
            "rope_theta": 100.0,
            "max_position_embeddings": 128,
            "rope_scaling": YARN
            | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3},
        },
    ),
}

# Relatives of Llama. Granite's multipliers are such that each of them, and RoPE, matters to the logits.
RELATIVES: dict[str, Json] = {
    "granite": {
        "architectures": ["GraniteForCausalLM"],
        "model_type": "granite",
        "embedding_multiplier": 6.0,
        "attention_multiplier": 0.375,
        "residual_multiplier": 0.6,
        "logits_scaling": 3.0,
    },
    "smollm3": {"architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3", "pad_token_id": None},
}
# Their GGUF files have weights of their own: the converter drops Granite's `head_dim`, and SmolLM3's older
# files imply that every fourth layer lacks RoPE. They are narrow since Granite's is committed whole.
NARROW: Json = DECODER | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rope_theta": 100.0,
}

# K-quants need rows that are a multiple of 256. Every block type occurs at least once.
WIDE: Json = BASES["llama"] | {"hidden_size": 256, "intermediate_size": 512}
MIXED_TYPES = {
    "blk.0.attn_q": "q4_k",
    "blk.0.attn_k": "q5_k",
    "blk.0.attn_v": "q6_k",
    "blk.0.attn_output": "iq4_xs",
    "blk.0.ffn_gate": "q3_k",
    "blk.0.ffn_up": "q2_k",
    "blk.0.ffn_down": "q4_k",
    "blk.1.attn_q": "q4_0",
    "blk.1.attn_k": "q8_0",
    "blk.1.attn_v": "q5_0",
    "blk.1.attn_output": "q5_1",
    "blk.1.ffn_gate": "iq4_nl",
    "blk.1.ffn_up": "q4_1",
    "blk.1.ffn_down": "q3_k",
}

# As in Qwen3-Embedding-8B, the config is that of a model with a head of its own, which the weights lack.
EMBEDDING: Json = BASES["qwen3"] | {"tie_word_embeddings": False}
EMBEDDED_TEXTS = ["Why is the sky blue?", "a", " Zinn ist weich, 锡很软 ", TRAINING_TEXT * 3]

FULL_SIZE_ROPE: dict[str, Json] = {
    "default": {"rope_theta": 1e4},
    "linear": {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3": {
        "rope_theta": 5e5,
        "rope_scaling": BASES["llama"]["rope_scaling"] | {"original_max_position_embeddings": 8192},
    },
    "yarn": {"rope_scaling": YARN | {"original_max_position_embeddings": 32768}},
    "yarn without an original context": {"rope_scaling": {"type": "yarn", "factor": 32.0}},
    "yarn, not truncated": {
        "rope_theta": 1.5e5,
        "rope_scaling": YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    },
    "yarn with mscale": {
        "rope_theta": 1e4,
        "rope_scaling": YARN
        | {"factor": 40.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 0.707},
    },
    "yarn with its own betas and attention factor": {
        "rope_scaling": YARN
        | {"original_max_position_embeddings": 8192, "beta_fast": 8, "beta_slow": 2, "attention_factor": 1.0}
    },
}


def write_json(path: Path, value: Json | list[Json]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def write_tensors(path: Path, tensors: Tensors) -> None:
    broken = [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
    if broken:
        raise RuntimeError(f"{path.name}: not finite: {broken}")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def draw(name: str, shape: torch.Size, gain: float = 1) -> Tensor:
    """Values that keep activations near 1 and make each tensor matter to the output, times `gain`."""
    if name.endswith("bias"):
        return seeded(name, shape, 0, 0.5 * gain)
    if len(shape) == 1:
        return seeded(name, shape, gain, 0.5 * gain)
    return seeded(name, shape, 0, math.sqrt(3 / shape[1]) * gain)


def some_columns(vocabulary: int) -> Tensor:
    return torch.linspace(0, vocabulary - 1, KEPT_LOGITS).int()


def new_model(config: Json) -> Any:
    model_class = getattr(transformers, config["architectures"][0])
    return model_class(model_class.config_class.from_dict(copy.deepcopy(config)))


def draw_missing(config: Json, known: Tensors) -> Tensors:
    parameters = new_model(config).named_parameters()
    return {name: draw(name, like.shape).bfloat16() for name, like in parameters if name not in known}


def write_tokenizer(folder: Path, more_special: Sequence[str] = ()) -> None:
    """A byte-level BPE that splits text as SmolLM2's does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[*SPECIAL_TOKENS, *more_special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    if tokenizer.get_vocab_size() != VOCABULARY:
        raise RuntimeError("the training text is too short to fill the vocabulary")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": False,
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[2],
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)


def write_model(folder: Path, config: Json, tensors: Tensors) -> Path:
    write_json(folder / "config.json", config)
    write_tensors(folder / "model.safetensors", tensors)
    write_tokenizer(folder)
    return folder


def load_model(folder: Path) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise RuntimeError(f"{folder} did not load cleanly: {report}")
    return model


def write_logits(out: Path, name: str, model: Any, tokens: Tensor, columns: Tensor | None = None) -> Tensor:
    logits: Tensor = model(input_ids=tokens[None], use_cache=False).logits[0]
    # Rounding to f16 costs 0.0002 in relative L2, a hundredth of the limit, and halves the files.
    tensors = {"tokens": tokens.int(), "logits": logits.half()}
    if columns is not None:
        tensors |= {"columns": columns.int(), "logits": logits[:, columns].half()}
    write_tensors(out / "logits" / f"{name}.safetensors", tensors)
    return logits


def require_large_activations(model: Any, tokens: Tensor) -> None:
    peaks: list[float] = []
    for module in (model.model.layers[0].mlp.down_proj, model.model.norm):
        module.register_forward_pre_hook(lambda _, inputs: peaks.append(float(inputs[0].abs().max())))
    model(input_ids=tokens[None], use_cache=False)
    print(f"largest gated activation and residual: {peaks}")
    if min(peaks) < 1e6:
        raise RuntimeError("activations stay below 1e6")


def write_checkpoints(out: Path, scratch: Path, tokens: Tensor) -> None:
    """Writes the bases to `out`, and each variant both as its changes there and whole in `scratch`."""
    logits: Tensors = {}
    columns = some_columns(VOCABULARY)
    for name, config in BASES.items():
        folder = write_model(out / name, config, draw_missing(config, {}))
        logits[name] = write_logits(out, name, load_model(folder), tokens)[:, columns]
    for name, variant in VARIANTS.items():
        config = BASES[variant.base] | variant.settings
        base = load_file(out / variant.base / "model.safetensors")
        changes = draw_missing(config, base)
        changes |= {key: draw(key, base[key].shape, gain).bfloat16() for key, gain in variant.gains.items()}
        write_json(out / "variants" / name / "config.json", config)
        if changes:
            write_tensors(out / "variants" / name / "changes.safetensors", changes)
        folder = write_model(scratch / name, config, base | changes)
        logits[name] = write_logits(out, name, load_model(folder), tokens, columns)[:, columns]
        for other in logits.keys() - {name}:
            effect = float((logits[name] - logits[other]).norm() / logits[other].norm())
            if effect < MIN_EFFECT:
                raise RuntimeError(f"{name} is only {effect:.3f} from {other}, so it would test nothing")
    require_large_activations(load_model(scratch / "llama-large"), tokens)


class LlamaCpp:
    """llama.cpp's own tools."""

    def __init__(self, source: Path, programs: Path) -> None:
        self.source, self.programs = source, programs
        sys.path[:0] = [str(source), str(source / "gguf-py")]

    def convert(self, folder: Path, file: Path, dtype: str, *options: str, pre: str = "smollm") -> Path:
        arguments = ["convert", str(folder), "--outfile", str(file), "--outtype", dtype, *options]
        # The converter knows pre-tokenizers only by a hash of real vocabularies.
        with (
            mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value=pre),
            mock.patch.object(sys, "argv", arguments),
        ):
            runpy.run_path(str(self.source / "convert_hf_to_gguf.py"), run_name="__main__")
        return file

    def run(self, program: str, *arguments: str | Path) -> None:
        subprocess.run([self.programs / program, *arguments], check=True)


def load_dequantized(config: Json, file: Path) -> Any:
    """The Llama model whose weights are exactly those of a quantised GGUF."""
    import gguf  # Late, so that it is the copy which the converter needs.

    model = new_model(config).float().eval()
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if ".q_proj." in name or ".k_proj." in name:  # The converter interleaves the halves of each head.
            pairs = values.reshape(-1, config["head_dim"] // 2, 2, *values.shape[1:])
            values = pairs.transpose(1, 2).reshape(values.shape)
        parameter.copy_(values)
    return model


def write_ggufs(out: Path, scratch: Path, tokens: Tensor, tools: LlamaCpp) -> None:
    folder = out / "gguf"
    folder.mkdir(exist_ok=True)
    tools.convert(out / "llama", folder / "llama.gguf", "f16")
    tools.convert(scratch / "qwen3-yarn-tuned", folder / "qwen3-yarn-tuned.gguf", "bf16")
    whole = tools.convert(out / "qwen2", scratch / "qwen2.gguf", "f16")
    tools.run("llama-gguf-split", "--split-max-tensors", "10", whole, folder / "qwen2")

    file = tools.convert(scratch / "llama-biases", folder / "llama-biases-q8_0.gguf", "q8_0")
    config = BASES["llama"] | VARIANTS["llama-biases"].settings
    write_logits(out, file.stem, load_dequantized(config, file), tokens)

    wide = write_model(scratch / "llama-mixed", WIDE, draw_missing(WIDE, {}))
    dense, file = tools.convert(wide, scratch / "wide.gguf", "f16"), folder / "llama-mixed.gguf"
    overrides = [part for name, dtype in MIXED_TYPES.items() for part in ("--tensor-type", f"{name}={dtype}")]
    tools.run("llama-quantize", *overrides, dense, file, "Q4_K_M")
    refill_gguf(file)
    write_logits(out, file.stem, load_dequantized(WIDE, file), tokens)


def write_relatives(out: Path, scratch: Path, tokens: Tensor, tools: LlamaCpp) -> None:
    llama = load_file(out / "llama" / "model.safetensors")
    for name, settings in RELATIVES.items():
        config = BASES["llama"] | settings | {"rope_scaling": None}
        if name == "smollm3":
            config["no_rope_layers"] = [0, 1]
        write_json(out / "variants" / name / "config.json", config)
        model = load_model(write_model(scratch / name, config, llama))
        write_logits(out, name, model, tokens, some_columns(VOCABULARY))

        config = NARROW | settings
        narrow = write_model(scratch / f"{name}-narrow", config, draw_missing(config, {}))
        write_logits(out, narrow.name, load_model(narrow), tokens)
        tools.convert(narrow, out / "gguf" / f"{narrow.name}.gguf", "bf16")


def write_embedding_model(folder: Path) -> None:
    tensors = draw_missing(EMBEDDING, {})
    del tensors["lm_head.weight"]
    write_model(folder, EMBEDDING, {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    # The token that it appends is not the one that its config calls EOS.
    tokenizer, end = Tokenizer.from_file(str(folder / "tokenizer.json")), SPECIAL_TOKENS[0]
    template = processors.TemplateProcessing(f"$A {end}", f"$A $B {end}", [(end, 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    stages = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules: list[Json] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(stages.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = "cls_token mean_tokens max_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    pooling: Json = {f"pooling_mode_{mode}": mode == "lasttoken" for mode in modes.split()}
    pooling |= {"word_embedding_dimension": EMBEDDING["hidden_size"], "include_prompt": True}
    write_json(folder / "1_Pooling" / "config.json", pooling)


def write_embeddings(out: Path, tools: LlamaCpp) -> None:
    write_embedding_model(out / "embedding")
    tools.convert(out / "embedding", out / "gguf" / "embedding.gguf", "bf16")
    cases: Json = {"texts": EMBEDDED_TEXTS}
    for name, poolings in {"embedding": ["last", "mean"], "llama": ["mean"]}.items():
        loaders: Any = transformers
        tokenizer = loaders.AutoTokenizer.from_pretrained(out / name)
        model = loaders.AutoModel.from_pretrained(out / name, dtype=torch.float32)
        for text in EMBEDDED_TEXTS:
            states = model(input_ids=tokenizer(text, return_tensors="pt")["input_ids"]).last_hidden_state[0]
            print(f"{name} embeds {len(states)} tokens")
            for pooling in poolings:
                vector = states[-1] if pooling == "last" else states.mean(0)
                values = [round(value, 5) for value in (vector / vector.norm()).tolist()]
                cases.setdefault(f"{name} {pooling}", []).append(values)
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in cases.items()]
    (out / "embeddings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_smollm2(out: Path, folder: Path) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.apply_chat_template(SMOLLM2_CHAT, return_tensors="pt")["input_ids"][0]
    model = load_model(folder)
    # A spread of columns, and those of the text's own tokens, which hold the large logits.
    columns = torch.tensor(sorted({*range(0, model.config.vocab_size, 128), *tokens.tolist()}))
    write_logits(out, "smollm2", model, tokens, columns)


def write_rope(out: Path) -> None:
    lines = []
    for name, settings in FULL_SIZE_ROPE.items():
        settings = {"rope_theta": 1e6, "rope_scaling": None, "max_position_embeddings": 131072} | settings
        rotary = new_model(BASES["llama"] | settings).model.rotary_emb
        frequencies = [float(f"{value:.8g}") for value in rotary.inv_freq.tolist()]
        case = {"settings": settings, "frequencies": frequencies, "scale": rotary.attention_scaling}
        lines.append(f"  {json.dumps(name)}: {json.dumps(case)}")
    (out / "rope.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--llama-source", type=Path, required=True, help="holds convert_hf_to_gguf.py")
    parser.add_argument("--llama-bin", type=Path, required=True, help="holds llama-quantize")
    parser.add_argument("--smollm2", type=Path, required=True, help="SmolLM2-135M-Instruct's folder")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokens = torch.randint(len(SPECIAL_TOKENS), VOCABULARY, (TOKEN_COUNT,))
    with editing(arguments.out) as staged, tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        write_checkpoints(staged, scratch, tokens)
        tools = LlamaCpp(arguments.llama_source, arguments.llama_bin)
        write_ggufs(staged, scratch, tokens, tools)
        write_embeddings(staged, tools)
        write_relatives(staged, scratch, tokens, tools)
        write_smollm2(staged, arguments.smollm2)
        write_rope(staged)


if __name__ == "__main__":
    main()
