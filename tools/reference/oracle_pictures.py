#!/usr/bin/env python3
"""Draw the pictures that tests use, and record what Pillow and transformers make of them.

    oracle_pictures.py FIXTURES --llama-source DIR    the checkpoints of oracle_multimodal.py must be there
    oracle_pictures.py FIXTURES --smolvlm DIR --photos DIR

FIXTURES/pictures               the pictures; formats/ has one in every form that a file can take
FIXTURES/pictures/levels.bin    safetensors: Pillow's decoding of formats/, and torchvision's resizing
FIXTURES/pictures/pillow.bin    safetensors: Pillow's own resizing, cropping, grey and RGBA
FIXTURES/pictures/*.json        the processors' tokens and pixels, and real SmolVLM's answers
FIXTURES/idefics3, gguf/        a small SmolVLM, as published and by llama.cpp's converter
FIXTURES/logits                 NAME-pictures, as oracle.py writes them
"""

import argparse
import hashlib
import itertools
import json
import struct
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from oracle import (
    TRAINING_TEXT,
    VOCABULARY,
    WIDTHS,
    Json,
    LlamaCpp,
    Tensors,
    some_columns,
    write_json,
    write_tensors,
)
from oracle_multimodal import draw_all, load_model
from PIL import Image, ImageDraw, ImageFont, ImageOps
from recipes import editing
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional
from transformers.image_transforms import convert_to_rgb

LOADERS: Any = transformers
ORIENTATION = 0x0112
QUESTION = "What do the two pictures have in common, and where do they differ?"
FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}
# Heights and widths: tiny, halfway between two sizes, a screen's, a phone's and long ones.
SIZES = [(1, 1), (7, 5), (48, 80), (68, 68), (112, 144), (333, 500), (1080, 1920), (4032, 3024), (30, 170)]
# What the published models' processors have, which is also what an mmproj file implies.
PUBLISHED: Json = {
    "qwen3_5": {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
    "gemma4": {"max_soft_tokens": 280},
}

SMOL_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<end_of_utterance>", "<fake_token_around_image>", "<image>"]
SMOL_SPECIAL += ["<global-img>", *(f"<row_{row}_col_{column}>" for row in "123" for column in "123")]
SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}{{ '<end_of_utterance>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SMOL_TILE = 68  # As in the larger SmolVLM, the patches leave a margin.
SMOL: Json = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": SMOL_SPECIAL.index("<image>"),
    "pad_token_id": 0,
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY,
    "text_config": {
        "architectures": ["VLlama3ForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "eos_token_id": 2,
        **WIDTHS,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100_000,
        "tie_word_embeddings": False,
    },
    "vision_config": {
        "model_type": "idefics3",
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
        "image_size": SMOL_TILE,
        "patch_size": 8,
    },
}
SMOL_PROCESSOR: Json = {
    "image_processor_type": "Idefics3ImageProcessor",
    "processor_class": "Idefics3Processor",
    "size": {"longest_edge": 200},
    "max_image_size": {"longest_edge": SMOL_TILE},
    "resample": FILTERS["lanczos"],
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.5, 0.4],
}


def noise(height: int, width: int) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


def draw_shapes(height: int, width: int) -> Image.Image:
    picture, random = Image.new("RGB", (width, height), "wheat"), np.random.default_rng(height)
    pen = ImageDraw.Draw(picture)
    for shape in [pen.ellipse, pen.rectangle] * 20:
        x, y, across, down = random.random(4) * [width, height, width / 3, height / 3]
        box = (x - across / 2, y - down / 2, x + across / 2, y + down / 2)
        shape(box, fill=tuple(random.integers(0, 256, 3)), outline="black")
    return picture


def write_16_bits(file: Path, picture: Image.Image) -> None:
    """Pillow writes only grey at this depth."""

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.tobytes() for row in (np.array(picture).astype(int) * 257).astype(">u2"))
    header = b"IHDR" + struct.pack(">IIBBBBB", *picture.size, 16, 2, 0, 0, 0)
    file.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")
    )


def write_formats(folder: Path) -> Tensors:
    folder.mkdir(parents=True, exist_ok=True)
    plain = draw_shapes(21, 35)
    clear = plain.copy()
    clear.putalpha(noise(21, 35).convert("L").point(lambda level: min(max(3 * level - 255, 0), 255)))
    for name in ("plain.png", "plain.gif", "plain.jpg", "lossy.webp"):
        plain.save(folder / name)
    plain.save(folder / "progressive.jpg", progressive=True, subsampling=0)
    plain.save(folder / "clear.gif", transparency=0)
    plain.quantize().save(folder / "palette.png", transparency=0)
    plain.convert("CMYK").save(folder / "cmyk.jpg")
    plain.convert("L").save(folder / "grey.jpg")
    plain.convert("L").save(folder / "grey.png")
    clear.convert("LA").save(folder / "grey-clear.png")
    clear.save(folder / "clear.png")
    clear.save(folder / "clear.webp", lossless=True)
    for name in ("moving.gif", "moving.png", "moving.webp"):
        plain.save(folder / name, save_all=True, append_images=[ImageOps.invert(plain)], lossless=True)
    for turn, suffix in [*((turn, "png") for turn in range(2, 9)), (6, "jpg"), (8, "webp")]:
        exif = Image.Exif()
        exif[ORIENTATION] = turn
        plain.save(folder / f"turned-{turn}.{suffix}", exif=exif, lossless=True)
    write_16_bits(folder / "deep.png", plain)
    Image.fromarray(np.array(plain.convert("L")).astype(np.uint16) * 257).save(folder / "grey-deep.png")

    def decoded(name: str) -> torch.Tensor:
        # Pillow clips grey of 16 bits where it should scale it.
        upright = ImageOps.exif_transpose(Image.open(folder / name.replace("grey-deep", "grey")))
        return torch.tensor(convert_to_rgb(upright, return_numpy=True))

    return {f"formats/{file.name}": decoded(file.name) for file in sorted(folder.iterdir())}


def resizings(picture: Image.Image) -> Tensors:
    levels = torch.tensor(np.array(picture)).permute(2, 0, 1)
    return {
        f"{name} {size}": functional.resize(levels, size, InterpolationMode(name)).permute(1, 2, 0)
        for name in FILTERS
        for size in ([13, 9], [40, 64], [29, 20], [3, 47], [1, 1])
    }


def write_pillows_operations(folder: Path) -> None:
    picture = Image.open(folder / "noise.png")
    # Widths and heights. The last two lie on either side of where Pillow changes the order of its passes.
    sizes = [(9, 13), (64, 40), (20, 29), (47, 3), (1, 1), (60, 11), (42, 19), (42, 18)]
    results = {f"lanczos {size}": picture.resize(size, Image.Resampling.LANCZOS) for size in sizes}
    results["grey"] = picture.convert("L")
    results["cropped"] = picture.crop((5, 20, 17, 29))
    results["clear"] = Image.open(folder / "formats" / "clear.png")
    levels = {name: torch.tensor(np.array(result)) for name, result in results.items()}
    write_tensors(folder / "pillow.bin", levels)


def write_small_smolvlm(folder: Path) -> None:
    tensors = draw_all(SMOL, {})
    tensors["lm_head.weight"] = tensors["model.text_model.embed_tokens.weight"].flip(0)
    write_tensors(folder / "model.safetensors", {name: tensor.bfloat16() for name, tensor in tensors.items()})
    write_json(folder / "config.json", SMOL)
    write_json(folder / "preprocessor_config.json", SMOL_PROCESSOR)
    write_json(
        folder / "processor_config.json", {"image_seq_len": 16, "processor_class": "Idefics3Processor"}
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SMOL_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    # Two line breaks are one token in the real vocabulary too.
    tokenizer.train_from_iterator([TRAINING_TEXT, *["\n\n"] * 50], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": SMOL_SPECIAL[2],
        "pad_token": SMOL_SPECIAL[0],
    }
    write_json(folder / "tokenizer_config.json", settings)
    (folder / "chat_template.jinja").write_text(SMOL_TEMPLATE)


def prepare(processor: Any, pictures: list[Image.Image], question: str, settings: Json) -> Any:
    parts = [*[{"type": "image"}] * len(pictures), {"type": "text", "text": question}]
    chat = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return processor(
        text=[text],
        images=[pictures],
        add_special_tokens=False,
        return_tensors="pt",
        images_kwargs=dict(settings),
    )


def expansions(processor: Any, settings: Json) -> list[Json]:
    """The tokens for a picture of each size, each with how often it repeats."""
    found = []
    for height, width in SIZES:
        tokens = prepare(processor, [Image.new("RGB", (width, height))], "Hi", settings)["input_ids"][0]
        runs = [[token, len(list(run))] for token, run in itertools.groupby(tokens.tolist())]
        found.append({"size": [height, width], "tokens": runs})
    return found


def resizing_steps(processor: Any, file: Path, settings: Json) -> Json:
    """Each size that the processor takes a picture through, with the digest of its pixels there."""
    steps, resize = [], functional.resize

    def recorded(*arguments: Any, **options: Any) -> Any:
        resized = resize(*arguments, **options)
        levels = resized.squeeze(0).permute(1, 2, 0).contiguous().numpy()
        steps.append({"size": levels.shape[:2], "sha256": hashlib.sha256(levels).hexdigest()})
        return resized

    with mock.patch.object(functional, "resize", recorded):
        processor.image_processor([Image.open(file)], **settings)
    return {"file": file.name, "resample": int(processor.image_processor.resample), "steps": steps}


def write_reference(file: Path, model: Any, inputs: Any) -> None:
    logits = model(**inputs, use_cache=False).logits[0]
    columns = some_columns(logits.shape[1])
    tokens = inputs["input_ids"][0].int()
    write_tensors(file, {"tokens": tokens, "columns": columns, "logits": logits[:, columns].half()})


def write_random_models(fixtures: Path, tools: LlamaCpp) -> None:
    folder = fixtures / "pictures"
    levels = write_formats(folder / "formats")
    noise(29, 47).save(folder / "noise.png")
    write_tensors(folder / "levels.bin", levels | resizings(noise(29, 47)))
    write_pillows_operations(folder)
    draw_shapes(530, 740).save(folder / "wide.png")
    # The second has the first's size, and so its tokens.
    draw_shapes(101, 57).save(folder / "tall.webp", lossless=True)
    ImageOps.flip(draw_shapes(101, 57)).save(folder / "flipped.png")

    write_small_smolvlm(fixtures / "idefics3")
    converted = fixtures / "gguf" / "idefics3"
    converted.mkdir(exist_ok=True)
    tools.convert(fixtures / "idefics3", converted / "idefics3-q8_0.gguf", "q8_0")
    tools.convert(fixtures / "idefics3", converted / "mmproj-idefics3-f16.gguf", "f16", "--mmproj")

    files, tokens, pixels = [folder / "wide.png", folder / "tall.webp"], {}, []
    for name in ("qwen3_5", "gemma4", "idefics3"):
        processor, model = LOADERS.AutoProcessor.from_pretrained(fixtures / name), load_model(fixtures / name)
        forms: dict[str, Json] = {name: {}}
        if name in PUBLISHED:
            forms[f"{name}-published"] = PUBLISHED[name]
        for form, settings in forms.items():
            inputs = prepare(processor, [Image.open(file) for file in files], QUESTION, settings)
            write_reference(fixtures / "logits" / f"{form}-pictures.safetensors", model, inputs)
            tokens[form] = expansions(processor, settings)
            pixels += [resizing_steps(processor, file, settings) for file in files]
    (folder / "processors.json").write_text(json.dumps({"tokens": tokens, "pixels": pixels}) + "\n")


def write_answers(fixtures: Path, smolvlm: Path, photos: Path) -> None:
    sign = Image.new("RGB", (900, 200), "white")
    pen = ImageDraw.Draw(sign)
    pen.text((450, 100), "Ferry leaves at 7:45", "navy", ImageFont.load_default(80), anchor="mm")
    sign.save(fixtures / "pictures" / "sign.png")
    processor, model, answers = LOADERS.AutoProcessor.from_pretrained(smolvlm), load_model(smolvlm), []
    # A tile takes seconds on a small CPU, so the photographs get one each.
    for file, side, question in [
        (photos / "chelsea.png", 512, "What animal is this, and what colour are its eyes?"),
        (photos / "rocket.jpg", 512, "What is in the middle of this picture?"),
        (fixtures / "pictures" / "sign.png", 2048, "What does the sign say?"),
    ]:
        inputs = prepare(processor, [Image.open(file)], question, {"size": {"longest_edge": side}})
        length = inputs["input_ids"].shape[1]
        reply = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, length:]
        text = processor.decode(reply, skip_special_tokens=True)
        answers.append(
            {"file": file.name, "side": side, "question": question, "prompt": length, "answer": text}
        )
    write_json(fixtures / "pictures" / "smolvlm.json", {"answers": answers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("--llama-source", type=Path, help="holds convert_hf_to_gguf.py")
    parser.add_argument("--smolvlm", type=Path, help="the folder of HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--photos", type=Path, help="scikit-image's, which scripts/setup.sh fetches")
    arguments = parser.parse_args()
    if not arguments.llama_source and not (arguments.smolvlm and arguments.photos):
        parser.error("give --llama-source, or --smolvlm and --photos")

    torch.set_grad_enabled(False)
    if arguments.llama_source:
        with editing(arguments.fixtures) as fixtures:
            write_random_models(fixtures, LlamaCpp(arguments.llama_source, Path()))
    if arguments.smolvlm and arguments.photos:
        write_answers(arguments.fixtures, arguments.smolvlm, arguments.photos)


if __name__ == "__main__":
    main()
