"""Write a GGUF with a real model's shapes and random weights, for measuring speed and memory only.

Needs the PyPI packages gguf and numpy. Like llama-quantize, the 4-bit and 5-bit mixes keep the
output matrix in Q6_K; the _m mixes also keep half of the value and ffn_down matrices in Q6_K.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T

GRID_TYPES = (T.IQ3_S, T.IQ3_XXS, T.IQ2_S, T.IQ2_XS, T.IQ2_XXS, T.IQ1_S)
RARE_TYPES = (*GRID_TYPES, T.IQ1_M, T.MXFP4, T.NVFP4, T.Q1_0)
# the usual type and the type of the sensitive matrices
MIXES = {
    "q4_0": (T.Q4_0, T.Q6_K),
    "q8_0": (T.Q8_0, T.Q8_0),
    "q4_k_m": (T.Q4_K, T.Q6_K),
    "q5_k_m": (T.Q5_K, T.Q6_K),
    "f16": (T.F16, T.F16),
} | {kind.name.lower(): (kind, kind) for kind in RARE_TYPES}
# byte offset and value of each f16 scale in a block, sized so that activations stay finite
SCALES = {
    T.Q4_0: {0: 3e-3},
    T.Q8_0: {0: 2e-4},
    T.Q4_K: {0: 5e-5, 2: 3.75e-4},
    T.Q5_K: {0: 2.5e-5, 2: 3.875e-4},
    T.Q6_K: {208: 1e-5},
    T.Q1_0: {0: 1e-2},
} | {kind: {0: 1e-3 if kind == T.IQ1_S else 1e-4} for kind in GRID_TYPES}
MEDIA_TOKENS = ["<|image>", "<|image|>", "<image|>", "<|audio>", "<|audio|>", "<audio|>"]
# A prime above any vocabulary, so that no row of a table repeats.
POOL_BLOCKS = 1_000_003
RNG = np.random.default_rng(0)


@cache
def random_blocks(kind: T) -> np.ndarray:
    if kind == T.F16:
        return (RNG.standard_normal((32 * POOL_BLOCKS, 1), np.float32) * 0.015).astype(np.float16)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = np.frombuffer(RNG.bytes(POOL_BLOCKS * size), np.uint8).reshape(POOL_BLOCKS, size).copy()
    for offset, value in SCALES.get(kind, {}).items():
        blocks[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)
    if kind == T.MXFP4:
        blocks[:, 0] = 119  # Its scale is a power of two.
    if kind == T.NVFP4:
        blocks[:, :4] = 2  # Four scales in FP8.
    if kind == T.IQ1_M:
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | [0, 0, 0x40, 0x10]  # The nibbles of its scale.
    return blocks


def matrix(rows: int, columns: int, kind: T) -> np.ndarray:
    """A run of the pool from a random place on, which takes no memory unless it is longer than the pool."""
    pool, count = random_blocks(kind), rows * columns // gguf.GGML_QUANT_SIZES[kind][0]
    if count >= len(pool):
        return np.resize(pool, (count, pool.shape[1])).reshape(rows, -1)
    start = RNG.integers(len(pool) - count)
    return pool[start : start + count].reshape(rows, -1)


class File:
    def __init__(self, path: str, mix: str) -> None:
        self.path, self.mix = path, mix
        self.usual, self.sensitive = MIXES[mix]

    def begin(self, architecture: str) -> gguf.GGUFWriter:
        self.writer = gguf.GGUFWriter(self.path, architecture)
        return self.writer

    def begin_decoder(
        self, architecture: str, layers: int, width: int, heads: int, kv_heads: int | list[int], ffn: int
    ) -> gguf.GGUFWriter:
        writer = self.begin(architecture)
        writer.add_block_count(layers)
        writer.add_context_length(32768)
        writer.add_embedding_length(width)
        writer.add_feed_forward_length(ffn)
        writer.add_head_count(heads)
        writer.add_head_count_kv(kv_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        self.fill("output_norm.weight", 1, width)
        return writer

    def vocabulary(self, size: int, width: int, tied: bool, controls: list[str]) -> None:
        tokens = ["<unk>", "<s>", "</s>"] + [f"<0x{byte:02X}>" for byte in range(256)] + controls
        kinds = [2, 3, 3] + [6] * 256 + [3] * len(controls) + [1] * (size - len(tokens))
        tokens += [f"\u2581w{index}" for index in range(size - len(tokens))]
        # Gemma 4's tokenizer is refused without a merge.
        tokens[-3:] = ["a", "b", "ab"]
        self.writer.add_token_merges(["a b"])
        self.writer.add_tokenizer_model("llama")
        self.writer.add_token_list(tokens)
        self.writer.add_token_scores([0.0] * size)
        self.writer.add_token_types(kinds)
        self.writer.add_bos_token_id(1)
        self.writer.add_eos_token_id(2)
        self.matrix("token_embd", size, width, self.sensitive if tied else self.usual)
        if not tied:
            self.matrix("output", size, width, self.sensitive)

    def raised(self, layer: int) -> T:
        return self.sensitive if self.mix.endswith("_m") and layer % 2 == 0 else self.usual

    def matrix(self, name: str, rows: int, columns: int, kind: T | None = None) -> None:
        kind = self.usual if kind is None else kind
        self.writer.add_tensor(f"{name}.weight", matrix(rows, columns, kind), raw_dtype=kind)

    def noise(self, name: str, scale: float, *shape: int) -> None:
        self.writer.add_tensor(name, RNG.standard_normal(shape, np.float32) * scale)

    def fill(self, name: str, value: float, *shape: int) -> None:
        self.writer.add_tensor(name, np.full(shape, value, np.float32))

    def norms(self, block: str, size: int, *names: str) -> None:
        for name in names:
            self.fill(f"{block}.{name}.weight", 1, size)

    def attention(self, layer: int, width: int, queries: int, keys: int, attended: int) -> None:
        self.matrix(f"blk.{layer}.attn_q", queries, width)
        self.matrix(f"blk.{layer}.attn_k", keys, width)
        self.matrix(f"blk.{layer}.attn_v", keys, width, self.raised(layer))
        self.matrix(f"blk.{layer}.attn_output", width, attended)

    def feed_forward(self, layer: int, width: int, ffn: int, suffix: str = "") -> None:
        self.matrix(f"blk.{layer}.ffn_gate{suffix}", ffn, width)
        self.matrix(f"blk.{layer}.ffn_up{suffix}", ffn, width)
        self.matrix(f"blk.{layer}.ffn_down{suffix}", width, ffn, self.raised(layer))

    def experts(self, layer: int, width: int, ffn: int, count: int, kinds: tuple[T, T]) -> None:
        """`kinds` are the type of `gate` and `up`, and that of `down`."""
        self.noise(f"blk.{layer}.ffn_gate_inp.weight", 0.05, count, width)
        for name, rows, columns in (("gate", ffn, width), ("up", ffn, width), ("down", width, ffn)):
            self.stack(f"blk.{layer}.ffn_{name}_exps", count, rows, columns, kinds[name == "down"])

    def stack(self, name: str, count: int, rows: int, columns: int, kind: T) -> None:
        stack = matrix(count * rows, columns, kind).reshape(count, rows, -1)
        self.writer.add_tensor(f"{name}.weight", stack, raw_dtype=kind)

    def clamped(self, name: str, rows: int, columns: int) -> None:
        self.matrix(name, rows, columns)
        for side in ("input", "output"):
            self.fill(f"{name}.{side}_min", -20, 1)
            self.fill(f"{name}.{side}_max", 20, 1)

    def finish(self) -> None:
        self.writer.write_header_to_file()
        self.writer.write_kv_data_to_file()
        self.writer.write_tensors_to_file()


def plain_decoder(architecture: str, sizes: tuple[int, int, int, int, int, int], file: File) -> None:
    layers, width, heads, kv_heads, ffn, vocabulary = sizes
    keys = width // heads * kv_heads
    file.begin_decoder(architecture, layers, width, heads, kv_heads, ffn).add_rope_freq_base(1e4)
    file.vocabulary(vocabulary, width, architecture == "qwen2", [])
    for layer in range(layers):
        file.norms(f"blk.{layer}", width, "attn_norm", "ffn_norm")
        file.attention(layer, width, width, keys, width)
        file.feed_forward(layer, width, ffn)
        if architecture == "qwen2":
            for name, rows in (("q", width), ("k", keys), ("v", keys)):
                file.noise(f"blk.{layer}.attn_{name}.bias", 0.1, rows)


def qwen3_moe(file: File) -> None:
    layers, width, heads, kv_heads, head, ffn, experts = 48, 2048, 32, 4, 128, 768, 128
    writer = file.begin_decoder("qwen3moe", layers, width, heads, kv_heads, 6144)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(8)
    writer.add_expert_feed_forward_length(ffn)
    file.vocabulary(151936, width, False, [])
    for layer in range(layers):
        file.norms(f"blk.{layer}", width, "attn_norm", "ffn_norm")
        file.norms(f"blk.{layer}", head, "attn_q_norm", "attn_k_norm")
        file.attention(layer, width, heads * head, kv_heads * head, heads * head)
        file.experts(layer, width, ffn, experts, (file.usual, file.raised(layer)))


def glm4_flash(file: File) -> None:
    layers, width, heads, ffn, experts = 47, 2048, 20, 1536, 64
    query_rank, rank, plain, turned, value = 768, 512, 192, 64, 256
    writer = file.begin_decoder("deepseek2", layers, width, heads, 1, 10240)
    writer.add_key_length(rank + turned)
    writer.add_value_length(rank)
    writer.add_key_length_mla(plain + turned)
    writer.add_value_length_mla(value)
    writer.add_q_lora_rank(query_rank)
    writer.add_kv_lora_rank(rank)
    writer.add_rope_dimension_count(turned)
    writer.add_rope_freq_base(1e6)
    writer.add_leading_dense_block_count(1)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(4)
    writer.add_expert_shared_count(1)
    writer.add_expert_feed_forward_length(ffn)
    writer.add_expert_weights_scale(1.8)
    writer.add_expert_weights_norm(True)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    file.vocabulary(154880, width, False, [])
    for layer in range(layers):
        block = f"blk.{layer}"
        file.norms(block, width, "attn_norm", "ffn_norm")
        file.norms(block, query_rank, "attn_q_a_norm")
        file.norms(block, rank, "attn_kv_a_norm")
        file.matrix(f"{block}.attn_q_a", query_rank, width)
        file.matrix(f"{block}.attn_q_b", heads * (plain + turned), query_rank)
        file.matrix(f"{block}.attn_kv_a_mqa", rank + turned, width, T.Q8_0)
        file.stack(f"{block}.attn_k_b", heads, rank, plain, T.Q8_0)
        file.stack(f"{block}.attn_v_b", heads, value, rank, T.Q8_0)
        file.matrix(f"{block}.attn_output", width, heads * value)
        file.feed_forward(layer, width, *((ffn, "_shexp") if layer else (10240, "")))
        if layer:
            file.noise(f"{block}.exp_probs_b.bias", 0.01, experts)
            file.experts(layer, width, ffn, experts, (file.usual, file.raised(layer)))


def granite4_tiny(file: File) -> None:
    layers, width, heads, ffn, experts, inner, mamba_heads, state = 40, 1536, 12, 512, 64, 3072, 48, 128
    kv_heads = [4 * (layer % 10 == 5) for layer in range(layers)]
    writer = file.begin_decoder("granitehybrid", layers, width, heads, kv_heads, ffn)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(6)
    writer.add_expert_shared_feed_forward_length(2 * ffn)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_state_size(state)
    writer.add_ssm_group_count(1)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_time_step_rank(mamba_heads)
    writer.add_rope_scaling_finetuned(False)
    writer.add_attention_scale(1 / 128)
    writer.add_embedding_scale(12.0)
    writer.add_residual_scale(0.22)
    writer.add_logit_scale(6.0)
    file.vocabulary(100352, width, True, [])
    for layer in range(layers):
        block = f"blk.{layer}"
        file.norms(block, width, "attn_norm", "ffn_norm")
        if kv_heads[layer]:
            file.attention(layer, width, width, 4 * width // heads, width)
        else:
            file.matrix(f"{block}.ssm_in", 2 * inner + 2 * state + mamba_heads, width)
            file.noise(f"{block}.ssm_conv1d.weight", 0.5, inner + 2 * state, 4)
            file.noise(f"{block}.ssm_conv1d.bias", 0.1, inner + 2 * state)
            file.noise(f"{block}.ssm_dt.bias", 0.1, mamba_heads)
            file.fill(f"{block}.ssm_a", -1, mamba_heads, 1)
            file.fill(f"{block}.ssm_d", 1, mamba_heads, 1)
            file.fill(f"{block}.ssm_norm.weight", 1, 1, inner)
            file.matrix(f"{block}.ssm_out", width, inner)
        file.feed_forward(layer, width, 2 * ffn, "_shexp")
        file.experts(layer, width, ffn, experts, (file.usual, file.raised(layer)))


def gpt_oss(file: File) -> None:
    """Its experts are in MXFP4 whatever the mix. The usual file has the rest in Q8_0."""
    layers, width, heads, kv_heads, head, experts = 24, 2880, 64, 8, 64, 32
    writer = file.begin_decoder("gpt-oss", layers, width, heads, kv_heads, width)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(1.5e5)
    writer.add_sliding_window(128)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(4)
    writer.add_expert_feed_forward_length(width)
    file.vocabulary(201088, width, False, [])
    for layer in range(layers):
        block = f"blk.{layer}"
        file.norms(block, width, "attn_norm", "post_attention_norm")
        file.attention(layer, width, heads * head, kv_heads * head, heads * head)
        file.experts(layer, width, width, experts, (T.MXFP4, T.MXFP4))
        file.noise(f"{block}.attn_sinks.weight", 1, heads)
        file.noise(f"{block}.ffn_gate_inp.bias", 0.1, experts)
        for name, rows in (
            ("q", heads * head),
            ("k", kv_heads * head),
            ("v", kv_heads * head),
            ("output", width),
        ):
            file.noise(f"{block}.attn_{name}.bias", 0.01, rows)
        for name in ("gate", "up", "down"):
            file.noise(f"{block}.ffn_{name}_exps.bias", 0.01, experts, width)


def qwen3_5(file: File) -> None:
    """With the linear layers' projections apart, which every build of llama.cpp reads."""
    layers, width, heads, kv_heads, head, ffn = 32, 2560, 16, 4, 256, 9216
    key_heads, value_heads, state, taps = 16, 32, 128, 4
    values, channels = value_heads * state, (2 * key_heads + value_heads) * state
    writer = file.begin_decoder("qwen35", layers, width, heads, kv_heads, ffn)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_count(64)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_full_attention_interval(4)
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_state_size(state)
    writer.add_ssm_group_count(key_heads)
    writer.add_ssm_time_step_rank(value_heads)
    writer.add_ssm_inner_size(values)
    file.vocabulary(248320, width, True, [])
    for layer in range(layers):
        block = f"blk.{layer}"
        file.norms(block, width, "attn_norm", "post_attention_norm")
        file.feed_forward(layer, width, ffn)
        if layer % 4 == 3:
            file.norms(block, head, "attn_q_norm", "attn_k_norm")
            file.attention(layer, width, 2 * heads * head, kv_heads * head, heads * head)
            continue
        file.matrix(f"{block}.attn_qkv", channels, width, file.raised(layer))
        file.matrix(f"{block}.attn_gate", values, width)
        file.matrix(f"{block}.ssm_alpha", value_heads, width)
        file.matrix(f"{block}.ssm_beta", value_heads, width)
        file.matrix(f"{block}.ssm_out", width, values)
        file.noise(f"{block}.ssm_conv1d.weight", 0.5, channels, taps)
        file.noise(f"{block}.ssm_dt.bias", 1, value_heads)
        file.fill(f"{block}.ssm_a", -0.1, value_heads)
        file.norms(block, state, "ssm_norm")


def gemma4(file: File) -> None:
    layers, width, heads, kv_heads, ffn, vocabulary, per_layer = 42, 2560, 8, 2, 10240, 262144, 256
    sliding_head, full_head = 256, 512
    slides = [layer % 6 != 5 for layer in range(layers)]
    writer = file.begin_decoder("gemma4", layers, width, heads, kv_heads, ffn)
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}", full_head)
        writer.add_uint32(f"gemma4.{key}_swa", sliding_head)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_final_logit_softcapping(30)
    writer.add_sliding_window(512)
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(18)
    writer.add_embedding_length_per_layer_input(per_layer)
    file.vocabulary(vocabulary, width, True, MEDIA_TOKENS)
    writer.add_tensor("rope_freqs.weight", np.float32([1] * 64 + [1e30] * (full_head // 2 - 64)))
    file.matrix("per_layer_token_embd", vocabulary, layers * per_layer, file.sensitive)
    file.matrix("per_layer_model_proj", layers * per_layer, width, T.F16)
    file.fill("per_layer_proj_norm.weight", 1, per_layer)
    for layer in range(layers):
        block, head = f"blk.{layer}", sliding_head if slides[layer] else full_head
        file.norms(block, width, "attn_norm", "ffn_norm")
        # With updates as large as the residual in every layer, random weights would be chaotic.
        for name in ("post_attention_norm", "post_ffw_norm", "post_norm"):
            file.fill(f"{block}.{name}.weight", 0.25, width)
        # Scores are not divided by the root of the head's size, so the norms keep them small.
        file.fill(f"{block}.attn_q_norm.weight", head**-0.5, head)
        file.norms(block, head, "attn_k_norm")
        file.attention(layer, width, heads * head, kv_heads * head, heads * head)
        file.feed_forward(layer, width, ffn)
        file.matrix(f"{block}.inp_gate", per_layer, width)
        file.matrix(f"{block}.proj", width, per_layer)
        file.fill(f"{block}.layer_output_scale.weight", 1, 1)


def gemma4_towers(file: File) -> None:
    writer = file.begin("clip")
    writer.add_type("mmproj")
    for tower, sizes in (("vision", (16, 768, 3072, 12)), ("audio", (12, 1024, 4096, 8))):
        keys = ("block_count", "embedding_length", "feed_forward_length", "attention.head_count")
        for key, size in zip((*keys, "projection_dim"), (*sizes, 2560), strict=True):
            writer.add_uint32(f"clip.{tower}.{key}", size)
        writer.add_bool(f"clip.has_{tower}_encoder", True)
        writer.add_string(f"clip.{tower}.projector_type", f"gemma4{tower[0]}")
        writer.add_float32(f"clip.{tower}.attention.layer_norm_epsilon", 1e-6)
    gemma4_vision(file, 16, 768, 3072)
    gemma4_audio(file, 12, 1024, 4096)


def gemma4_vision(file: File, layers: int, width: int, ffn: int) -> None:
    file.writer.add_vision_patch_size(16)
    file.writer.add_vision_image_mean([0.0] * 3)
    file.writer.add_vision_image_std([1.0] * 3)
    file.noise("v.patch_embd.weight", 0.02, width, 3, 16, 16)
    file.noise("v.position_embd.weight", 0.02, 2, 10240, width)
    file.matrix("mm.input_projection", 2560, width)
    for block in (f"v.blk.{layer}" for layer in range(layers)):
        file.norms(block, width, "ln1", "ln2", "attn_post_norm", "ffn_post_norm")
        file.fill(f"{block}.attn_q_norm.weight", 0.125, 64)
        file.norms(block, 64, "attn_k_norm")
        for name in ("q", "k", "v", "out"):
            file.clamped(f"{block}.attn_{name}", width, width)
        file.clamped(f"{block}.ffn_gate", ffn, width)
        file.clamped(f"{block}.ffn_up", ffn, width)
        file.clamped(f"{block}.ffn_down", width, ffn)


def gemma4_audio(file: File, layers: int, width: int, ffn: int) -> None:
    for index, (inputs, outputs) in enumerate([(1, 128), (128, 32)]):
        file.noise(f"a.conv1d.{index}.weight", 0.1, outputs, inputs, 3, 3)
        file.norms(f"a.conv1d.{index}", outputs, "norm")
    file.noise("a.input_projection.weight", 0.02, width, 1024)
    file.matrix("a.pre_encode.out", 1536, width)
    file.noise("a.pre_encode.out.bias", 0.1, 1536)
    file.matrix("mm.a.input_projection", 2560, 1536)
    for block in (f"a.blk.{layer}" for layer in range(layers)):
        file.norms(block, width, "attn_pre_norm", "attn_post_norm", "conv_norm", "norm_conv", "ln2")
        file.norms(block, 128, "per_dim_scale")
        for name in ("attn_q", "attn_k", "attn_v", "attn_out", "conv_pw2"):
            file.clamped(f"{block}.{name}", width, width)
        file.matrix(f"{block}.attn_k_rel", width, width)
        file.clamped(f"{block}.conv_pw1", 2 * width, width)
        file.noise(f"{block}.conv_dw.weight", 0.4, width, 5)
        for second in ("", "_1"):
            file.norms(block, width, f"ffn_norm{second}", f"ffn_post_norm{second}")
            file.clamped(f"{block}.ffn_up{second}", ffn, width)
            file.clamped(f"{block}.ffn_down{second}", width, ffn)


MODELS: dict[str, Callable[[File], None]] = {
    # layers, width, heads, kv heads, feed-forward, vocabulary
    "tinyllama": partial(plain_decoder, "llama", (22, 2048, 32, 4, 5632, 32000)),
    "llama3.2-3b": partial(plain_decoder, "llama", (28, 3072, 24, 8, 8192, 128256)),
    "qwen2.5-3b": partial(plain_decoder, "qwen2", (36, 2048, 16, 2, 11008, 151936)),
    "llama2-7b": partial(plain_decoder, "llama", (32, 4096, 32, 32, 11008, 32000)),
    "llama3-8b": partial(plain_decoder, "llama", (32, 4096, 32, 8, 14336, 128256)),
    "qwen3-30b-a3b": qwen3_moe,
    "gpt-oss-20b": gpt_oss,
    "glm-4.7-flash": glm4_flash,
    "granite-4.0-h-tiny": granite4_tiny,
    "qwen3.5-4b": qwen3_5,
    "gemma4-e4b": gemma4,
    "gemma4-e4b-mmproj": gemma4_towers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("out")
    options = parser.parse_args()
    file = File(options.out, options.mix)
    MODELS[options.model](file)
    file.finish()


if __name__ == "__main__":
    main()
