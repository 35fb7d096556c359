"""The processors of the families in oracle_families.py that have towers, and their logits for media."""

import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from oracle import write_json, write_tokenizer
from oracle_multimodal import QWEN_PROCESSOR, write_gemma_tokenizer, write_qwen_tokenizer
from oracle_pictures import LOADERS, PUBLISHED, QUESTION, prepare, write_reference
from PIL import Image
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

GEMMA3_MEDIA = {
    "boi_token": "<start_of_image>",
    "image_token": "<image_soft_token>",
    "eoi_token": "<end_of_image>",
}
GEMMA3_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", *GEMMA3_MEDIA.values()]
# The processor's settings that an mmproj file stands for.
IMPLIED = {
    "qwen3": PUBLISHED["qwen3_5"],
    "gemma4": PUBLISHED["gemma4"],
    "ministral3": {"size": {"longest_edge": 112}},
}
PIXTRAL_SPECIAL = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]


def template(marker: str) -> str:
    """As in Gemma 3's, a line break comes just before a picture."""
    return (
        "{{ bos_token }}{% for message in messages %}{{ message.role + '\\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ '{marker}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    )


def qwen(folder: Path) -> None:
    write_qwen_tokenizer(folder)
    write_json(
        folder / "preprocessor_config.json",
        QWEN_PROCESSOR | {"size": {"longest_edge": 65_536, "shortest_edge": 4096}},
    )


def gemma3(folder: Path) -> None:
    # The real vocabulary too has runs of line breaks.
    write_gemma_tokenizer(folder, GEMMA3_SPECIAL, GEMMA3_MEDIA, ["\n" * count for count in (2, 3, 4)] * 50)
    (folder / "chat_template.jinja").write_text(template("<start_of_image>"))
    pictures = {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 112, "width": 112},
        "resample": 2,
    }
    levels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_pan_and_scan": None}
    write_json(folder / "preprocessor_config.json", pictures | levels | {"image_seq_length": 16})
    write_json(
        folder / "processor_config.json", {"processor_class": "Gemma3Processor", "image_seq_length": 16}
    )


def gemma4(kind: str, **sizes: int) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        processor = getattr(LOADERS, f"{kind}Processor")(
            tokenizer=write_gemma_tokenizer(folder),
            image_processor=getattr(LOADERS, f"{kind}ImageProcessor")(max_soft_tokens=70, **sizes),
            video_processor=getattr(LOADERS, f"{kind}VideoProcessor")(),
            feature_extractor=getattr(LOADERS, f"{kind}AudioFeatureExtractor")(),
            image_seq_length=70,
        )
        processor.to_json_file(folder / "processor_config.json")

    return write


def pixtral(folder: Path) -> None:
    write_tokenizer(folder, PIXTRAL_SPECIAL)
    (folder / "chat_template.jinja").write_text(template("[IMG]"))
    pictures = {
        "image_processor_type": "PixtralImageProcessor",
        "size": {"longest_edge": 196},
        "patch_size": 14,
    }
    levels = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
    write_json(folder / "preprocessor_config.json", pictures | levels)
    sizes = {"patch_size": 14, "spatial_merge_size": 2}
    write_json(folder / "processor_config.json", {"processor_class": "PixtralProcessor", **sizes})


PROCESSORS: dict[str, Callable[[Path], None]] = {
    **dict.fromkeys(("qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), qwen),
    "gemma3": gemma3,
    "gemma4_moe": gemma4("Gemma4"),
    "gemma4_unified": gemma4("Gemma4Unified", patch_size=4),
    "ministral3": pixtral,
}


def write_media_references(out: Path, name: str, model: Any) -> None:
    processor = LOADERS.AutoProcessor.from_pretrained(out / "families" / name)
    pictures = [Image.open(out / "pictures" / file) for file in ("wide.png", "tall.webp")]
    implied: Any = next((settings for start, settings in IMPLIED.items() if name.startswith(start)), {})
    for form, settings in ((name, {}), (f"{name}-published", implied)):
        inputs = prepare(processor, pictures, QUESTION, settings)
        # Only in Gemma 4 12B's `forward` do global layers see a picture whole: not in `generate`.
        with mock.patch.object(unified, "create_masks_for_generate", unified.create_masks_for_vision_model):
            write_reference(out / "logits" / f"{form}-pictures.safetensors", model, inputs)
    if name == "gemma4_unified":
        with wave.open(str(out / "attachments" / "chirp.wav")) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(1 << 15)
        chat = [{"role": "user", "content": [{"type": "audio"}, {"type": "text", "text": "Hi"}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        inputs = processor(text=[text], audio=[samples], add_special_tokens=False, return_tensors="pt")
        write_reference(out / "logits" / f"{name}-sound.safetensors", model, inputs)
