#!/usr/bin/env python3
"""Make the recordings that tests use, and record what soxr and transformers make of them.

    oracle_sound.py FIXTURES --whisper DIR    DIR is openai/whisper-tiny; it needs espeak-ng and ffmpeg

FIXTURES/sound                   speech; formats/ has one clip in every form that a file can take
FIXTURES/sound/containers        tones in tracks that start late, pause, are one of two, or can be cut short
FIXTURES/sound/samples.bin       safetensors: formats/ as ffmpeg decodes and soxr resamples it
FIXTURES/sound/features.bin      safetensors: frames from the feature extractors
FIXTURES/sound/transcripts.json  what the real and the small Whisper write
FIXTURES/whisper                 a small Whisper for English alone, with 128 mel bins, in F16
FIXTURES/logits                  whisper, and gemma4-sound for the checkpoint of oracle_multimodal.py
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import soundfile
import soxr
import torch
import transformers
from mutagen.mp4 import MP4, MP4FreeForm
from numpy.typing import NDArray
from oracle import MIN_EFFECT, Json, Tensors, write_json, write_tensors
from oracle_multimodal import draw_all, load_model
from recipes import editing
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Samples: TypeAlias = NDArray[np.float32]
LOADERS: Any = transformers
RATE = 16_000
FRAME_STEP = 37  # One in so many of Whisper's frames is kept, and the last.
QUESTION = "What is said in these two recordings?"

SHORT = "The ferry leaves the harbour at seven in the morning, and it comes back before dark."
GERMAN = "Guten Morgen. Das Wetter ist heute sehr schön, und wir gehen mit den Kindern in den Garten."
SPANISH = "Muchas gracias por todo."
LONG = """Every morning the baker opens his shop before the sun comes up. He lights the oven, and then he
makes the bread. The first people to come in are the drivers, who want coffee and something warm to eat.
After them come the children on their way to school. They look at the cakes in the window and count their
money. In the afternoon the street is quiet, so the baker reads the newspaper or talks with his neighbour
about the weather. When the evening comes he gives away what he has not sold. Then he washes the floor,
turns off the light, and walks home along the river. He has done this for thirty years, and he says that he
would not change a thing."""

# Each file's rate, channels and further options for ffmpeg.
FORMATS = {
    "u8.wav": (11_025, 1, "-c:a pcm_u8"),
    "s16.wav": (44_100, 2, "-c:a pcm_s16le"),
    "s24.wav": (22_050, 2, "-c:a pcm_s24le"),
    "s32.wav": (16_000, 1, "-c:a pcm_s32le"),
    "f32.wav": (24_000, 1, "-c:a pcm_f32le"),
    "f64.wav": (8000, 1, "-c:a pcm_f64le"),
    "mulaw.wav": (8000, 1, "-c:a pcm_mulaw"),
    "surround.wav": (12_000, 6, "-c:a pcm_s16le"),
    "prime.wav": (17_011, 1, "-c:a pcm_s16le"),
    "s16.flac": (48_000, 2, "-sample_fmt s16"),
    "high.flac": (96_000, 1, "-sample_fmt s32"),
    "stereo.mp3": (44_100, 2, "-b:a 128k"),
    "bare.mp3": (22_050, 1, "-q:a 4 -write_xing 0"),
    "vorbis.ogg": (44_100, 2, "-c:a libvorbis"),
    "voice.opus": (48_000, 1, "-c:a libopus -application voip -b:a 16k"),
    "music.opus": (48_000, 2, "-c:a libopus"),
    # As a browser records it, it ends with a whole packet.
    "browser.webm": (48_000, 1, "-c:a libopus -af atrim=end_sample=18888"),
    "aac.m4a": (44_100, 2, "-c:a aac -aac_pns 0"),
    "apple.m4a": (48_000, 1, "-c:a aac -aac_pns 0 -use_editlist 0"),
    "alac.m4a": (32_000, 1, "-c:a alac -sample_fmt s16p"),
    "s8.mov": (8000, 2, "-c:a pcm_s8"),
    "s24be.mov": (8000, 1, "-c:a pcm_s24be"),
    "s32le.mov": (8000, 1, "-c:a pcm_s32le"),
    "f32be.mov": (8000, 1, "-c:a pcm_f32be"),
    "mulaw.mov": (8000, 1, "-c:a pcm_mulaw"),
    "three.mov": (8000, 3, "-c:a pcm_s16be"),
    "lpcm.mov": (66_000, 1, "-c:a pcm_s16be"),
    "s16.aiff": (8000, 2, "-c:a pcm_s16be"),
    "s24.caf": (8000, 1, "-c:a pcm_s24le"),
    "alaw.caf": (8000, 1, "-c:a pcm_alaw"),
    "rf64.wav": (8000, 1, "-c:a pcm_s16le -rf64 always"),
    "bare.ts": (16_000, 1, "-c:a mp2 -b:a 64k"),
}
TONE = "-f lavfi -i sine=440:r=8000:d=4"
FILM = "-f lavfi -i color=s=16x16:r=1:d=8"
LATE = f"{FILM} -itsoffset 3 {TONE} -c:v mpeg4"
TRACKS = f"-f lavfi -i sine=880:r=8000:d=2 {TONE} -map 0 -map 1 -disposition:0 0 -disposition:1 default"
AAC = "-c:a aac -b:a 8k"
# Each file's arguments for ffmpeg.
CONTAINERS = {
    "late.mp4": f"{LATE} {AAC}",
    "late.mkv": f"{LATE} {AAC}",
    "late.ts": f"{LATE} {AAC}",
    "tracks.mp4": f"{TRACKS} {AAC}",
    "tracks.mkv": f"{TRACKS} {AAC}",
    "paused.mkv": f"{TONE} -af asetpts=PTS+floor(T/2)*3/TB {AAC}",
    "whole.m4a": f"{TONE} {AAC} -movflags faststart",
    "whole.mp4": f"{TONE} {AAC} -movflags empty_moov -frag_duration 1000000",
    "whole.aac": f"{TONE} {AAC}",
    "whole.ts": f"{TONE} {AAC} -pes_payload_size 0",
    "whole.mp3": f"{TONE} -b:a 8k",
    "whole.mp2": f"{TONE} -ar 16000 -b:a 16k",
    "whole.opus": f"{TONE} -b:a 8k -page_duration 200000",
    "whole.webm": f"{TONE} -b:a 8k",
    "whole-live.webm": f"{TONE} -b:a 8k -live 1",
    "whole.flac": f"{TONE} -metadata_header_padding 0",
    "whole-piped.flac": f"{TONE} -metadata_header_padding 0 -seekable 0",
    "whole.aiff": f"{TONE} -ar 2000 -c:a pcm_s8",
    "whole.caf": f"{TONE} -ar 2000 -c:a pcm_alaw",
    "whole.wav": f"{TONE} -ar 2000 -c:a pcm_u8 -rf64 always",
}
CLIP_SECONDS = 0.4
AAC_DELAY = 1024

# A model, a recording, and options as `pewter transcribe` takes them.
TRANSCRIPTS: list[tuple[str, str, Json]] = [
    ("real", "short.mp3", {}),
    ("real", "short.mp3", {"language": "en", "prompt": "The Ferry, the Harbour."}),
    ("real", "long.mp3", {}),
    ("real", "german.ogg", {}),
    ("real", "spanish.ogg", {"translate": True, "language": "spanish"}),
    ("small", "short.mp3", {}),
    ("small", "long.mp3", {"prompt": "Bread"}),
]

SPECIAL = [
    "endoftext",
    "startoftranscript",
    "en",
    "de",
    "translate",
    "transcribe",
    "startoflm",
    "startofprev",
]
SPECIAL += ["nocaptions", "notimestamps"]
IDS = {name: 256 + index for index, name in enumerate(SPECIAL)}
TOKENS: Json = {
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], IDS["endoftext"]),
    "decoder_start_token_id": IDS["startoftranscript"],
}
WHISPER: Json = {
    "architectures": ["WhisperForConditionalGeneration"],
    "model_type": "whisper",
    "vocab_size": 256 + len(SPECIAL) + 1501,
    "num_mel_bins": 128,
    "d_model": 64,
    **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 96},
    **{"decoder_layers": 2, "decoder_attention_heads": 1, "decoder_ffn_dim": 64},
    "max_source_positions": 1500,
    "max_target_positions": 32,
    **TOKENS,
}
GENERATION: Json = {
    **TOKENS,
    "is_multilingual": False,
    "max_length": 32,
    "max_initial_timestamp_index": 50,
    "no_timestamps_token_id": IDS["notimestamps"],
    "prev_sot_token_id": IDS["startofprev"],
    "begin_suppress_tokens": [IDS["endoftext"]],
    # All but printable ASCII, so that the text can be read.
    "suppress_tokens": [*range(94, 256), *range(IDS["startoftranscript"], IDS["notimestamps"])],
}


def ffmpeg(source: Path, options: str, target: Path) -> None:
    # ffmpeg's own Opus decoder resamples speech differently from the reference.
    decoder = ["-c:a", "libopus"] if source.suffix in (".opus", ".webm") else []
    quiet = ["-v", "error", "-y", *decoder, "-i", str(source), "-bitexact", "-map_metadata", "-1"]
    subprocess.run(["ffmpeg", *quiet, *options.split(), str(target)], check=True)


def speak(text: str, voice: str, options: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        spoken = Path(scratch) / "spoken.wav"
        subprocess.run(
            ["espeak-ng", "-v", voice, "-s", "150", "-w", spoken, " ".join(text.split())], check=True
        )
        ffmpeg(spoken, options, target)


def read(file: Path, seconds: float | None = None) -> Samples:
    """As librosa does for transformers: the mean of the channels, through soxr."""
    with tempfile.TemporaryDirectory() as scratch:
        ffmpeg(file, "-c:a pcm_f32le", Path(scratch) / "decoded.wav")
        channels, rate = soundfile.read(Path(scratch) / "decoded.wav", dtype="float32", always_2d=True)
    mono = channels.mean(1)[: seconds and round(seconds * rate)]
    length = -(-len(mono) * RATE // rate)
    resampled: Samples = soxr.resample(np.pad(mono, (0, 16)), rate, RATE, "HQ")[:length]
    return resampled


def write_formats(folder: Path) -> Tensors:
    """A sweep that goes far past what 16 kHz holds, with another tone in each channel."""
    folder.mkdir(parents=True, exist_ok=True)
    samples = {}
    for name, (rate, count, options) in FORMATS.items():
        time = np.arange(round(CLIP_SECONDS * rate)) / rate
        sweep = np.sin(2 * np.pi * min(0.45 * rate, 15_000) * time**2 / (2 * CLIP_SECONDS))
        channels = [
            0.3 * sweep + 0.3 * np.sin(2 * np.pi * 310 * (index + 1) * time) for index in range(count)
        ]
        with tempfile.TemporaryDirectory() as scratch:
            soundfile.write(Path(scratch) / "clip.wav", np.stack(channels, 1), rate, "FLOAT")
            ffmpeg(Path(scratch) / "clip.wav", options, folder / name)
        if name == "apple.m4a":
            tagged: Any = MP4(folder / name)
            text = f" 00000000 {AAC_DELAY:08X} {-len(time) % 1024:08X} {len(time):016X}"
            tagged["----:com.apple.iTunes:iTunSMPB"] = MP4FreeForm(text.encode())
            tagged.save()
        # ffmpeg leaves the padding at the end of these in.
        samples[name] = torch.from_numpy(
            read(folder / name, None if name.startswith("bare") else CLIP_SECONDS)
        ).half()
    ffmpeg(folder / "f64.wav", "-c:a ac3 -ar 32000 -b:a 32k -f mp4", folder.parent / "dolby.m4a")
    return samples


def write_containers(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, arguments in CONTAINERS.items():
        subprocess.run(
            ["ffmpeg", "-v", "error", "-y", *arguments.split(), "-bitexact", folder / name], check=True
        )


def whisper_features(samples: Samples, bins: int) -> torch.Tensor:
    long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
    extractor = LOADERS.WhisperFeatureExtractor(feature_size=bins)
    features: torch.Tensor = extractor(
        samples, sampling_rate=RATE, return_tensors="pt", **long
    ).input_features
    return features


def write_features(folder: Path) -> None:
    kept = {}
    for name, bins in [("short.mp3", 80), ("german.ogg", 128), ("long.mp3", 80)]:
        frames = whisper_features(read(folder / name), bins)[0].T
        kept[f"whisper {name}"] = torch.cat([frames[::FRAME_STEP], frames[-1:]])
    for name in ["formats/s16.wav", "formats/f64.wav"]:
        heard = LOADERS.Gemma4AudioFeatureExtractor()([read(folder / name)], return_tensors="pt")
        kept[f"gemma4 {name}"] = heard.input_features[heard.input_features_mask]
    write_tensors(folder / "features.bin", kept)


def write_small_whisper(folder: Path) -> None:
    """Unlike transformers, Pewter tries a doubtful window again, and returns to speech that was skipped. With
    other weights, either may happen in one of TRANSCRIPTS."""
    # So that attention and order matter, and the model is sure of its text.
    tensors = draw_all(WHISPER, {"q_proj.weight|positions.weight|decoder.layer_norm.weight": 4})
    write_tensors(folder / "model.safetensors", {name: tensor.half() for name, tensor in tensors.items()})
    write_json(folder / "config.json", WHISPER)
    (folder / "generation_config.json").write_text(json.dumps(GENERATION) + "\n")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def transcribe(folder: Path, file: Path, options: Json, is_trained: bool) -> Json:
    model, tokenizer = load_model(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    samples, generation = read(file), model.generation_config
    features = whisper_features(samples, model.config.num_mel_bins)
    settings: Json = {"return_timestamps": True}
    language = "en"
    if generation.is_multilingual:
        task = "translate" if options.get("translate") else "transcribe"
        settings |= {"task": task, "language": options.get("language")}
        language = tokenizer.id_to_token(int(model.detect_language(features))).strip("<|>")
    if "prompt" in options:
        prompt = tokenizer.encode(" " + options["prompt"], add_special_tokens=False).ids
        settings["prompt_ids"] = torch.tensor([generation.prev_sot_token_id, *prompt])
    segments = model.generate(features, return_segments=True, **settings)["segments"][0]

    def text(tokens: torch.Tensor) -> str:
        return str(tokenizer.decode(tokens[tokens < generation.eos_token_id].tolist()))

    duration = len(samples) / RATE
    # Pewter drops what starts after the recording has ended.
    segments = [segment for segment in segments if segment["start"] < duration]
    # It takes the words of a lone segment from a pass without timestamps, if the model is sure of those.
    if is_trained and len(segments) == 1:
        segments[0]["tokens"] = model.generate(features, **settings | {"return_timestamps": False})[0]
    return {
        "text": "".join(text(segment["tokens"]) for segment in segments).strip(),
        "language": language,
        "duration": duration,
        "segments": [
            {
                **{edge: round(min(float(segment[edge]), duration), 4) for edge in ("start", "end")},
                "text": text(segment["tokens"]).strip(),
            }
            for segment in segments
            if text(segment["tokens"]).strip()
        ],
    }


def write_whisper_logits(fixtures: Path) -> None:
    model, tokens = load_model(fixtures / "whisper"), torch.arange(12) * 131 + 7
    logits, other = (
        model(whisper_features(read(fixtures / "sound" / name), 128), decoder_input_ids=tokens[None]).logits[
            0
        ]
        for name in ("short.mp3", "german.ogg")
    )
    require_effect(logits, other)
    write_tensors(
        fixtures / "logits" / "whisper.safetensors", {"tokens": tokens.int(), "logits": logits.half()}
    )


def write_gemma_logits(fixtures: Path, model: Any, name: str) -> None:
    processor = LOADERS.AutoProcessor.from_pretrained(fixtures / "gemma4")
    content = [{"type": "audio"}, {"type": "audio"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    clips = [read(fixtures / "sound" / clip) for clip in ("hello.flac", "formats/s16.wav")]
    inputs, backwards = (
        processor(text=text, audio=audio, add_special_tokens=False, return_tensors="pt")
        for audio in (clips, [clip[::-1].copy() for clip in clips])
    )
    logits = model(**inputs).logits[0]
    require_effect(logits, model(**backwards).logits[0])
    tensors = {"tokens": inputs.input_ids[0].int(), "logits": logits.half()}
    write_tensors(fixtures / "logits" / f"{name}-sound.safetensors", tensors)


def require_effect(logits: torch.Tensor, of_another_sound: torch.Tensor) -> None:
    effect = float((logits - of_another_sound).norm() / logits.norm())
    if effect < MIN_EFFECT:
        raise RuntimeError(f"another sound changes the logits by only {effect}")


def write_all(fixtures: Path, whisper: Path) -> None:
    folder = fixtures / "sound"
    write_tensors(folder / "samples.bin", write_formats(folder / "formats"))
    write_containers(folder / "containers")
    speak(SHORT, "en-us", "-ar 44100 -ac 2 -b:a 64k", folder / "short.mp3")
    speak(LONG, "en-us", "-b:a 32k", folder / "long.mp3")
    speak(GERMAN, "de", "-ar 48000 -c:a libvorbis", folder / "german.ogg")
    speak(SPANISH, "es", "-c:a libvorbis", folder / "spanish.ogg")
    speak("Hello, how are you?", "en-us", "", folder / "hello.flac")
    write_features(folder)
    write_small_whisper(fixtures / "whisper")
    write_whisper_logits(fixtures)
    write_gemma_logits(fixtures, load_model(fixtures / "gemma4"), "gemma4")
    folders = {"real": whisper, "small": fixtures / "whisper"}
    cases = [
        {
            "model": model,
            "file": name,
            "options": options,
            **transcribe(folders[model], folder / name, options, model == "real"),
        }
        for model, name, options in TRANSCRIPTS
    ]
    write_json(folder / "transcripts.json", cases)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    parser.add_argument("--whisper", type=Path, required=True)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    with editing(arguments.fixtures) as fixtures:
        write_all(fixtures, arguments.whisper)


if __name__ == "__main__":
    main()
