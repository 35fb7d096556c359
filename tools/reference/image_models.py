"""Small image models in published layouts, each as a recipe and as the official code loads it."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import diffusers
import gguf
import spandrel
import torch
import transformers
from diffusers.loaders import single_file_utils
from image_recipes import Entry, Part, Recipes, Table
from oracle import BASES, SPECIAL_TOKENS, TRAINING_TEXT, VOCABULARY, Json, Tensors, new_model
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

DIFFUSERS: Any = diffusers
CONVERTERS: Any = single_file_utils
TRANSFORMERS: Any = transformers
Shapes = dict[str, tuple[int, ...]]
# By a pattern in the tensor's name; all that match multiply. A tuple scales equal shares of the rows.
Gains = dict[str, float | tuple[float, ...]]
Pipelines = dict[str, Any]

# Flux reads the states after layers 9, 18 and 27, and the last state would be normalised.
ENCODER: Json = BASES["qwen3"] | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 28,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "bos_token_id": VOCABULARY - 5,
    "eos_token_id": VOCABULARY - 3,
}
SHORT_ENCODER = ENCODER | {"num_hidden_layers": 4}
THINKING_TOKENS = ["<think>", "</think>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)

FLUX: Json = {
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 2,
    "mlp_ratio": 2.0,
    "joint_attention_dim": 3 * ENCODER["hidden_size"],
    "guidance_embeds": False,
}
DEEP_FLUX = FLUX | {"num_layers": 2, "num_single_layers": 2}
# The feed-forward width is 8/3 of this one, which makes it a multiple of 256.
Z_IMAGE: Json = {
    "dim": 384,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "n_heads": 3,
    "n_kv_heads": 3,
    "cap_feat_dim": ENCODER["hidden_size"],
    "axes_lens": [1536, 512, 512],
}
VAE: Json = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [32, 32, 64, 64],
    "layers_per_block": 1,
    "sample_size": 1024,
}
Z_IMAGE_VAE = VAE | {
    "latent_channels": 16,
    "scaling_factor": 0.3611,
    "shift_factor": 0.1159,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
FLUX_SCHEDULE: Json = {"shift": 3.0, "use_dynamic_shifting": True}
Z_IMAGE_SCHEDULE: Json = {"shift": 3.0}
UPSCALER_BLOCKS, UPSCALER_FEATURES, UPSCALER_GROWTH = 2, 16, 32

# Without these, attention averages over its keys and hides its own bugs, and pixels clip.
ENCODER_GAINS: Gains = {"embed_tokens": 8, "q_norm": 1.5, "o_proj|down_proj": 0.5}
FLUX_GAINS: Gains = {
    "norm_q|norm_added_q|query_norm": 4,
    "to_v|add_v": 2,
    "attn.qkv": (1, 1, 2),
    "modulation": 3,
    "context_embedder|txt_in": 0.5,
}
Z_IMAGE_GAINS: Gains = {"norm_q|q_norm": 2}
VAE_GAINS: Gains = {"decoder.conv_out": 0.5, r"to_q|attn_1\.q": 2}
UPSCALER_GAINS: Gains = {"rdb.*weight": 2, "conv_first.weight": 2, "conv_last.weight": 0.5}

# Every branch grows about as much as the stream that it joins, and the norms undo it all.
LARGE_ENCODER: Gains = {
    "embed_tokens": 2**15,
    "layernorm": 2**10,
    "v_proj": 2**9,
    "o_proj|down_proj": 0.125,
}
LARGE_FLUX: Gains = {
    "x_embedder": 2**18,
    "to_v|add_v": 2**17,
    "linear_in": 2**9,
    "to_qkv_mlp_proj": (1, 1, 2**18, 2**9, 2**9, 2**9, 2**9),
}
LARGE_Z_IMAGE: Gains = {
    "x_embedder|norm2|cap_embedder.1.bias": 2**18,
    "pad_token": 2**15,
    "norm1": 2**10,
    "to_v|cap_embedder.[01].weight": 2**9,
}
LARGE_VAE: Gains = {
    "conv_in": 2**17,
    "norm[12]": 2**10,
    "conv[12].weight": 2**9,
    r"(conv[12]|conv_shortcut|samplers.0.conv|to_out.0)\.bias": 2**18,
    "group_norm": 4,
    "to_[qk].weight": 0.25,
    "to_v": 2**17,
}

# From diffusers' names to those of single files. References go back through diffusers' own converters.
FLUX_NAMES = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    r"(modulation\w*)\.linear": r"\1.lin",
    "proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    r"single_transformer_blocks.(\d+).attn": r"single_blocks.\1",
    "transformer_blocks": "double_blocks",
    "to_qkv_mlp_proj": "linear1",
    "attn.to_[qkv]": "img_attn.qkv",
    "attn.add_[qkv]_proj": "txt_attn.qkv",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "to_out": "linear2",
    "attn.norm_added_": "txt_attn.norm_",
    r"\.attn.norm_": ".img_attn.norm_",
    "norm_q.weight": "norm.query_norm.scale",
    "norm_k.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    "ff_context": "txt_mlp",
    "linear_in": "0",
    "linear_out": "2",
}
Z_IMAGE_NAMES = {
    r"all_(\w+)\.2-1": r"\1",
    "to_out.0": "out",
    "to_[qkv]": "qkv",
    r"norm_([qk])\.": r"\1_norm.",
}
LDM_NAMES = {
    r"^quant_conv": "encoder.quant_conv",
    r"^post_quant_conv": "decoder.post_quant_conv",
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    "mid_block.resnets.0": "mid.block_1",
    "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    "to_([qkv])": r"\1",
    "down_blocks": "down",
    **{f"up_blocks.{index}": f"up.{3 - index}" for index in range(4)},
    "resnets": "block",
    "samplers.0": "sample",
}


def shapes_of(module: Any) -> Shapes:
    return {name: tuple(like.shape) for name, like in module.state_dict().items() if name != "lm_head.weight"}


def renamed(shapes: Shapes, names: dict[str, str]) -> Shapes:
    """Tensors that come to share a name are stacked."""
    result: Shapes = {}
    for name, shape in shapes.items():
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        result[name] = (result[name][0] + shape[0], *shape[1:]) if name in result else shape
    return result


def table_of(shapes: Shapes, dtype: str | Callable[[str, tuple[int, ...]], str], *gains: Gains) -> Table:
    """Values that keep activations near 1 and make each tensor matter to the output, times `gains`."""
    table = {}
    for name, shape in shapes.items():
        if name.endswith(("bias", "running_mean")):
            centre, deviation = 0.0, 0.3
        elif name.endswith("pad_token"):
            centre, deviation = 0.0, 1.0
        elif len(shape) == 1:
            centre, deviation = 1.0, 0.5 / math.sqrt(3)
        else:
            centre, deviation = 0.0, 1 / math.sqrt(math.prod(shape[1:]))
        found = [gain for each in gains for pattern, gain in each.items() if re.search(pattern, name)]
        shares = next((gain for gain in found if isinstance(gain, tuple)), (1.0,))
        factor = math.prod(gain for gain in found if not isinstance(gain, tuple))
        stored = "I64" if not shape else dtype if isinstance(dtype, str) else dtype(name, shape)
        table[name] = Entry(shape, stored, centre, deviation, tuple(factor * share for share in shares))
    return table


def quantised(types: dict[str, str]) -> Callable[[str, tuple[int, ...]], str]:
    """As in published GGUF files: F32 vectors, and BF16 for the matrices that no pattern matches."""

    def choose(name: str, shape: tuple[int, ...]) -> str:
        matches = (dtype for pattern, dtype in types.items() if re.search(pattern, name))
        return "F32" if len(shape) == 1 else next(matches, "BF16")

    return choose


def config_of(part: Any) -> Json:
    config: Json = json.loads(part.to_json_string())
    return config


def loaded(module: Any, tensors: Tensors) -> Any:
    module.load_state_dict(tensors, strict=True)
    return module.float().eval()


class Builder:
    def __init__(self, recipes: Recipes) -> None:
        self.recipes = recipes
        self.tokenizer, self.tokenizer_files = self.new_tokenizer()

    def new_tokenizer(self) -> tuple[Any, dict[str, Part]]:
        """Qwen's normaliser and splitting rule, with its added tokens after a small vocabulary."""
        trained = Tokenizer(models.BPE())
        trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=VOCABULARY - len(SPECIAL_TOKENS + THINKING_TOKENS),
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        trained.train_from_iterator([TRAINING_TEXT], trainer)
        model = json.loads(trained.to_str())["model"]
        tokenizer = TRANSFORMERS.Qwen2Tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])
        tokenizer.add_special_tokens({"extra_special_tokens": SPECIAL_TOKENS})
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in THINKING_TOKENS])
        tokenizer.chat_template = CHAT_TEMPLATE
        if len(tokenizer) != VOCABULARY:
            raise RuntimeError(f"the tokenizer has {len(tokenizer)} tokens")
        settings = {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "chat_template": CHAT_TEMPLATE,
        }
        whole = Part(tokenizer.backend_tokenizer.to_str().encode())
        return tokenizer, {
            "tokenizer.json": whole,
            "tokenizer_config.json": self.recipes.json(settings),
        }

    def encoder(self, name: str, config: Json, *gains: Gains) -> dict[str, Part]:
        table = table_of(shapes_of(new_model(config)), "BF16", ENCODER_GAINS, *gains)
        return {
            "config.json": self.recipes.json(config),
            "model.safetensors": self.recipes.safetensors(name, table),
        }

    def encoder_gguf(self) -> tuple[Part, Tensors]:
        """The file, and its values under transformers' names."""
        writer = gguf.GGUFWriter(None, "qwen3")
        writer.add_block_count(ENCODER["num_hidden_layers"])
        writer.add_context_length(ENCODER["max_position_embeddings"])
        writer.add_embedding_length(ENCODER["hidden_size"])
        writer.add_feed_forward_length(ENCODER["intermediate_size"])
        writer.add_head_count(ENCODER["num_attention_heads"])
        writer.add_head_count_kv(ENCODER["num_key_value_heads"])
        writer.add_key_length(ENCODER["head_dim"])
        writer.add_value_length(ENCODER["head_dim"])
        writer.add_rope_freq_base(ENCODER["rope_theta"])
        writer.add_layer_norm_rms_eps(ENCODER["rms_norm_eps"])
        tokens = self.tokenizer.convert_ids_to_tokens(range(VOCABULARY))
        kinds = dict.fromkeys(SPECIAL_TOKENS, gguf.TokenType.CONTROL)
        kinds |= dict.fromkeys(THINKING_TOKENS, gguf.TokenType.USER_DEFINED)
        merges = json.loads(self.tokenizer_files["tokenizer.json"].content)["model"]["merges"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(tokens)
        writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_eos_token_id(tokens.index("<|im_end|>"))
        writer.add_pad_token_id(tokens.index("<|endoftext|>"))
        writer.add_add_bos_token(False)
        writer.add_chat_template(CHAT_TEMPLATE)

        table = table_of(shapes_of(new_model(ENCODER)), quantised({"": "Q8_0"}), ENCODER_GAINS)
        mapping = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, ENCODER["num_hidden_layers"])
        names = {name: str(mapping.get_name(name, try_suffixes=[".weight"])) for name in table}
        part = self.recipes.gguf("qwen3-q8_0", {names[name]: table[name] for name in table}, writer)
        return part, {name: part.tensors[names[name]] for name in table}

    def module(self, name: str, module: Any, dtype: str, *gains: Gains, shards: int = 1) -> dict[str, Part]:
        table, stem = table_of(shapes_of(module), dtype, *gains), "diffusion_pytorch_model"
        files = {"config.json": self.recipes.json(config_of(module))}
        if shards == 1:
            return files | {f"{stem}.safetensors": self.recipes.safetensors(name, table)}
        shard_of: dict[str, str] = {}
        for index in range(shards):
            file, share = f"{stem}-{index + 1:05}-of-{shards:05}.safetensors", list(table)[index::shards]
            files[file] = self.recipes.safetensors(f"{name}-{index + 1}", {key: table[key] for key in share})
            shard_of |= dict.fromkeys(share, file)
        listing = self.recipes.json({"metadata": {}, "weight_map": shard_of})
        return files | {f"{stem}.safetensors.index.json": listing}

    def folder(self, name: str, index: Json, schedule: Json, **folders: dict[str, Part]) -> Any:
        """A diffusers folder, and the pipeline that diffusers loads from it."""
        scheduler = config_of(DIFFUSERS.FlowMatchEulerDiscreteScheduler(**schedule))
        folders["scheduler"] = {"scheduler_config.json": self.recipes.json(scheduler)}
        index = index | {
            "scheduler": ["diffusers", scheduler["_class_name"]],
            "tokenizer": ["transformers", "Qwen2Tokenizer"],
        }
        for part in ("transformer", "vae"):
            index[part] = ["diffusers", json.loads(folders[part]["config.json"].content)["_class_name"]]
        files = {"model_index.json": self.recipes.json(index)}
        for folder, parts in (folders | {"tokenizer": self.tokenizer_files}).items():
            files |= {f"{folder}/{file}": part for file, part in parts.items()}
        path = self.recipes.model(name, files)
        return DIFFUSERS.DiffusionPipeline.from_pretrained(path, dtype=torch.float32)

    def ldm_vae(self, name: str, vae: Any) -> Part:
        """A file in LDM's names, which is also loaded into `vae`."""
        table = table_of(renamed(shapes_of(vae), LDM_NAMES), "F32", VAE_GAINS)
        for key, entry in table.items():
            if "attn_1" in key and len(entry.shape) == 2:
                table[key] = replace(entry, shape=(*entry.shape, 1, 1))
        part = self.recipes.safetensors(name, table)
        # The converter predates Flux.2, which has a batch norm and keeps these convolutions in its halves.
        tensors = {re.sub(r"^\w+\.(?=\w*quant_conv)", "", key): value for key, value in part.tensors.items()}
        statistics = {key: value for key, value in tensors.items() if key.startswith("bn.")}
        loaded(vae, CONVERTERS.convert_ldm_vae_checkpoint(tensors, vae.config) | statistics)
        return part

    def assembled(self, kind: Any, schedule: Json, encoder: Tensors, **parts: Any) -> Any:
        head = {"lm_head.weight": encoder["model.embed_tokens.weight"]}
        return kind(
            scheduler=DIFFUSERS.FlowMatchEulerDiscreteScheduler(**schedule),
            text_encoder=loaded(new_model(ENCODER), encoder | head),
            tokenizer=self.tokenizer,
            **parts,
        )

    def flux(self, encoder_gguf: Part, dequantised_encoder: Tensors) -> Pipelines:
        index: Json = {
            "_class_name": "Flux2KleinPipeline",
            "text_encoder": ["transformers", "Qwen3ForCausalLM"],
        }
        distilled = index | {"is_distilled": True}
        transformer, vae = DIFFUSERS.Flux2Transformer2DModel(**FLUX), DIFFUSERS.AutoencoderKLFlux2(**VAE)
        plain = {
            "text_encoder": self.encoder("qwen3", ENCODER),
            "transformer": self.module("flux2", transformer, "BF16", FLUX_GAINS),
            "vae": self.module("flux2-vae", vae, "BF16", VAE_GAINS),
        }
        large = {
            "text_encoder": self.encoder("qwen3-large", ENCODER, LARGE_ENCODER),
            "transformer": self.module("flux2-large", transformer, "BF16", FLUX_GAINS, LARGE_FLUX),
            "vae": self.module("flux2-vae-large", vae, "BF16", VAE_GAINS, LARGE_VAE),
        }
        pipelines = {
            name: self.folder(name, settings, FLUX_SCHEDULE, **folders)
            for name, settings, folders in [
                ("flux2-klein", distilled, plain),
                ("flux2-klein-base", index, plain),
                ("flux2-klein-large", distilled, large),
            ]
        }

        def single(config: Json, part: Part, encoder: Tensors, vae: Any) -> Any:
            tensors = CONVERTERS.convert_flux2_transformer_checkpoint_to_diffusers(dict(part.tensors))
            transformer = loaded(DIFFUSERS.Flux2Transformer2DModel(**config), tensors)
            parts = {"transformer": transformer, "vae": vae, "is_distilled": True}
            return self.assembled(DIFFUSERS.Flux2KleinPipeline, FLUX_SCHEDULE, encoder, **parts)

        shapes = renamed(shapes_of(transformer), FLUX_NAMES)
        tokenizer = {"tokenizer.json": self.tokenizer_files["tokenizer.json"]}
        plain_vae = plain["vae"]["diffusion_pytorch_model.safetensors"]
        k_quants = {"qkv|linear1": "Q4_K", "mlp.0|attn.proj": "Q5_K", "mlp.2|linear2|modulation": "Q6_K"}
        for name, label, types, others in [
            ("flux2-klein-files", "Q8_0", {"_blocks": "Q8_0"}, tokenizer),
            ("flux2-klein-k-quants", "Q4_K_M", k_quants, {}),
        ]:
            table = table_of(shapes, quantised(types), FLUX_GAINS)
            part = self.recipes.gguf(f"flux2-{label.lower()}", table, gguf.GGUFWriter(None, "flux"))
            files = {"Qwen3-Q8_0.gguf": encoder_gguf, "vae.safetensors": plain_vae}
            self.recipes.model(name, {f"flux-2-klein-{label}.gguf": part} | files | others)
            pipelines[name] = single(FLUX, part, dequantised_encoder, pipelines["flux2-klein"].vae)

        shapes = renamed(shapes_of(DIFFUSERS.Flux2Transformer2DModel(**DEEP_FLUX)), FLUX_NAMES)
        part = self.recipes.safetensors("flux2-single", table_of(shapes, "BF16", FLUX_GAINS))
        encoder = plain["text_encoder"]["model.safetensors"]
        files = {"qwen3.safetensors": encoder, "ae.safetensors": self.ldm_vae("flux2-vae-ldm", vae)}
        self.recipes.model("flux2-klein-single", {"flux-2-klein.safetensors": part} | files | tokenizer)
        return pipelines | {"flux2-klein-single": single(DEEP_FLUX, part, encoder.tensors, vae)}

    def z_image(self, encoder_gguf: Part, dequantised_encoder: Tensors) -> Pipelines:
        index = {"_class_name": "ZImagePipeline", "text_encoder": ["transformers", "Qwen3Model"]}
        transformer = DIFFUSERS.ZImageTransformer2DModel(**Z_IMAGE)
        vae = DIFFUSERS.AutoencoderKL(**Z_IMAGE_VAE)
        plain = {
            "text_encoder": self.encoder("qwen3-short", SHORT_ENCODER),
            "transformer": self.module("z-image", transformer, "BF16", Z_IMAGE_GAINS, shards=2),
            "vae": self.module("z-image-vae", vae, "BF16", VAE_GAINS),
        }
        large = {
            "text_encoder": self.encoder(
                "qwen3-short-large", SHORT_ENCODER, LARGE_ENCODER, {"o_proj|down_proj": 8}
            ),
            "transformer": self.module("z-image-large", transformer, "BF16", Z_IMAGE_GAINS, LARGE_Z_IMAGE),
            "vae": self.module("z-image-vae-large", vae, "BF16", VAE_GAINS, LARGE_VAE),
        }
        pipelines = {
            name: self.folder(name, index, Z_IMAGE_SCHEDULE, **folders)
            for name, folders in [("z-image", plain), ("z-image-large", large)]
        }

        types = quantised({"w2": "Q6_K", "attention|feed_forward|adaLN_modulation.0": "Q8_0"})
        table = table_of(renamed(shapes_of(transformer), Z_IMAGE_NAMES), types, Z_IMAGE_GAINS)
        part = self.recipes.gguf("z-image-q8_0", table, gguf.GGUFWriter(None, "lumina2"))
        files = {"Qwen3-Q8_0.gguf": encoder_gguf, "ae.safetensors": self.ldm_vae("z-image-vae-ldm", vae)}
        self.recipes.model("z-image-files", {"z-image-turbo-Q8_0.gguf": part} | files)
        loaded(
            transformer, CONVERTERS.convert_z_image_transformer_checkpoint_to_diffusers(dict(part.tensors))
        )
        pipelines["z-image-files"] = self.assembled(
            DIFFUSERS.ZImagePipeline, Z_IMAGE_SCHEDULE, dequantised_encoder, transformer=transformer, vae=vae
        )
        return pipelines

    def generators(self) -> Pipelines:
        encoder = self.encoder_gguf()
        return self.flux(*encoder) | self.z_image(*encoder)

    def upscaler(self, name: str, scale: int, dtype: str) -> Any:
        """An RRDBNet in basicsr's names, as spandrel loads it."""
        features, growth = UPSCALER_FEATURES, UPSCALER_GROWTH
        convolutions = {"conv_first": (features, 3 * (4 // scale) ** 2)}
        for block in range(UPSCALER_BLOCKS):
            for dense, index in ((dense, index) for dense in "123" for index in range(5)):
                outputs = growth if index < 4 else features
                convolutions[f"body.{block}.rdb{dense}.conv{index + 1}"] = (
                    outputs,
                    features + index * growth,
                )
        convolutions |= dict.fromkeys(["conv_body", "conv_up1", "conv_up2", "conv_hr"], (features, features))
        convolutions["conv_last"] = (3, features)
        shapes: Shapes = {}
        for key, (outputs, inputs) in convolutions.items():
            shapes |= {f"{key}.weight": (outputs, inputs, 3, 3), f"{key}.bias": (outputs,)}
        table, file = table_of(shapes, dtype, UPSCALER_GAINS), f"{name}.safetensors"

        def with_last_biases(biases: list[float]) -> Any:
            table["conv_last.bias"] = Entry((3,), dtype, 1.0, 0.0, tuple(biases))
            folder = self.recipes.model(name, {file: self.recipes.safetensors(name, table)})
            return spandrel.ModelLoader().load_from_file(folder / file).float().eval()

        # Grey stays grey, so that few pixels clip.
        means = with_last_biases([0.0] * 3).model(torch.full((1, 3, 32, 32), 0.5)).mean((0, 2, 3))
        return with_last_biases([round(0.5 - float(mean), 2) for mean in means])
