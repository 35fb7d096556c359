"""Train the network that finds speech, crates/media/src/sound/vad.f16, and write its test's reference.

It needs Debian's apt-get, dpkg and espeak-ng, and takes about a quarter of an hour on one core. The
recordings are those of the Debian packages below, each by that package's authors. Speech is mixed with the
rest at random, and a frame's label comes from the energy of the speech alone.
"""

import argparse
import io
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch

# Each package, with the files of it that are used.
SPEECH = {
    "fillets-ng-data-cs": "**/cs/*.ogg",
    "fillets-ng-data-nl": "**/nl/*.ogg",
    "ktuberling-data": "**/sounds/*/*.*",
    **{f"asterisk-core-sounds-{language}-wav": "**/[cdv]*.wav" for language in ["es", "fr", "it", "ru"]},
}
EFFECTS = {"colobot-common-sounds": "**/*.*", "lincity-ng-data": "**/*.*", "sonic-pi-samples": "**/*.flac"}
MUSIC = {
    "drascula-music": "**/audio/*.ogg",
    "extremetuxracer-data": "**/*.ogg",
    "fillets-ng-data": "**/music/*.ogg",
    "freedroidrpg-data": "**/music/*.ogg",
    "hedgewars-data": "**/Music/*.ogg",
    "planetblupi-music-ogg": "**/*.ogg",
    "singularity-music": "**/*.ogg",
    "supertux-data": "**/music/**/*.ogg",
    "warmux-data": "**/music/**/*.ogg",
    "wesnoth-1.16-music": "**/*.ogg",
    "xmoto-data": "**/*.ogg",
}
MAX_FILES, MAX_SECONDS = 1200, 120
# As in vad.rs. A step is two of Whisper's frames.
RATE, BINS, WIDTH, DILATIONS = 16_000, 80, 48, [1, 2, 4, 8, 16, 32, 1]
SILENCE, DECAY, RANGE = -10.0, 0.024, 5.0
RUMBLE = 2
STEPS_PER_CLIP, BATCH = 300, 32
ROOT = Path(__file__).parent.parent

random = np.random.default_rng(0)
mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), BINS + 2)
EDGES = np.where(mels < 15, mels / 0.015, 1000 * 6.4 ** ((mels - 15) / 27))
CENTRES = EDGES[1:-1]
BANDS = np.stack(
    [
        np.interp(np.arange(201) * 40.0, EDGES[at : at + 3], [0, 2 / (EDGES[at + 2] - EDGES[at]), 0])
        for at in range(BINS)
    ],
    axis=1,
)
# Each shifts pitch and formants, as another speaker would.
WARPS = [
    np.stack([np.interp(CENTRES * scale, CENTRES, row) for row in np.eye(BINS)]).astype("f4")
    for scale in np.geomspace(0.78, 1.28, 25)
]


def powers(samples: np.ndarray) -> np.ndarray:
    padded = np.pad(samples, 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][: len(samples) // 320 * 2]
    spectrum = np.abs(np.fft.rfft(frames * np.hanning(401)[:400])) ** 2 @ BANDS
    return np.asarray(np.maximum(spectrum, 10**SILENCE).reshape(-1, 2, BINS).mean(1), "f4")


def decode(source: Path | io.BytesIO) -> np.ndarray:
    with soundfile.SoundFile(source) as file:
        file.seek(max(0, file.frames - MAX_SECONDS * file.samplerate) // 3)
        samples = file.read(MAX_SECONDS * file.samplerate, "float32", always_2d=True).mean(1)
        return np.asarray(soxr.resample(samples, file.samplerate, RATE, "LQ"))


def recordings(package: str, pattern: str, cache: Path) -> list[np.ndarray]:
    folder, kept = cache / package, cache / f"{package}.npz"
    if not kept.exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, check=True)
        subprocess.run(["dpkg", "-x", *folder.glob("*.deb"), folder], check=True)
        paths = sorted(
            p for p in folder.glob(pattern) if not p.is_symlink() and p.suffix in (".ogg", ".wav", ".flac")
        )
        sounds = (decode(path) for path in paths[:: len(paths) // MAX_FILES + 1])
        np.savez(kept, *(powers(sound) for sound in sounds if len(sound) > 3200 and sound.any()))
    return list(np.load(kept).values())


def synthetic_speech() -> Iterator[np.ndarray]:
    """Words of the licence, in many voices and accents."""
    words = (ROOT / "LICENSE-APACHE").read_text().split()
    languages = ["en", "en-us", "de", "fr", "es", "ru", "hi", "ar", "vi", "fi", "pt", "tr", "ko"]
    voices = ["", "+m1", "+m3", "+m7", "+f1", "+f2", "+f4", "+croak", "+klatt", "+whisper", "+whisperf"]
    for _ in range(300):
        start, voice = random.integers(len(words) - 20), random.choice(languages) + random.choice(voices)
        options = ["-v", voice, "-p", str(random.integers(15, 90)), "-s", str(random.integers(120, 240))]
        text = " ".join(words[start : start + random.integers(1, 16)]).encode()
        wave = subprocess.run(
            ["espeak-ng", "--stdout", *options], input=text, capture_output=True, check=True
        )
        yield powers(np.pad(decode(io.BytesIO(wave.stdout)), 800))


def synthetic_tones() -> Iterator[np.ndarray]:
    """Beeps, hums, sirens and simple tunes."""
    for _ in range(1000):
        sound = np.zeros(6 * RATE)
        for _ in range(random.choice([1, 1, 2, 4])):
            time = np.arange(int(RATE * min(6, np.exp(random.uniform(-2.3, 2.8))))) / RATE
            pitch, slope = np.exp(random.uniform(3.9, 7.4)), random.uniform(0.3, 4)
            sweep = random.choice([0, 0, 0.02, 0.2, 0.5, 0.9]) * np.sin(
                2 * np.pi * 10 ** random.uniform(-0.7, 0.8) * time
            )
            envelope = np.exp(-random.choice([0, 3, 12]) * time) * (
                time < random.uniform(0.4, 1.5) * time[-1]
            )
            for start in range(0, len(sound) - len(time) + 1, len(time)):
                phase = 2 * np.pi * pitch * 2 ** (random.integers(12) / 12) * np.cumsum(1 + sweep) / RATE
                partials = range(1, 1 + min(random.choice([1, 3, 8]), int(3000 / pitch)))
                sound[start : start + len(time)] += envelope * sum(
                    np.sin(n * phase) / n**slope for n in partials
                )
        yield powers(0.1 * sound)


def spread(flags: np.ndarray, reach: int) -> np.ndarray:
    return np.convolve(flags, np.ones(2 * reach + 1))[reach:-reach] > 0


def colour() -> np.ndarray:
    """A random filter's gain in each band."""
    gain = np.interp(np.arange(BINS), np.linspace(0, BINS, 6), random.normal(0, 0.5, 6))
    is_telephone = random.random() < 0.12
    if is_telephone or random.random() < 0.15:
        gain -= np.clip((CENTRES - random.uniform(2500, 3800 if is_telephone else 7000)) / 100, 0, 7)
    if is_telephone or random.random() < 0.15:
        gain -= np.clip((random.uniform(100, 550) - CENTRES) / 80, 0, 4)
    return np.asarray(10**gain, "f4")


def stretch(pool: list[np.ndarray], longest_gap: float) -> tuple[np.ndarray, np.ndarray]:
    """A clip of recordings one after another, and where they are loud."""
    clip, labels = np.zeros((STEPS_PER_CLIP, BINS), "f4"), np.zeros(STEPS_PER_CLIP, bool)
    at, pace = int(random.uniform(-0.5, 1) * longest_gap), random.uniform(0.75, 1.3)
    while at < STEPS_PER_CLIP:
        sound = pool[random.integers(len(pool))]
        steps = np.arange(random.integers(max(1, len(sound) - STEPS_PER_CLIP)), len(sound) - 1, pace)
        part = sound[steps[: STEPS_PER_CLIP - max(at, 0)].astype(int)]
        energy, place = part.sum(1), slice(max(at, 0), max(at, 0) + len(part))
        labels[place] = energy > 10**-2.8 * sound.max()
        clip[place] = part / np.square(energy).mean() ** 0.5
        at = place.stop + int(random.random() ** 2 * longest_gap)
    return clip @ WARPS[random.integers(len(WARPS))] * colour(), labels


def reverberate(clip: np.ndarray) -> np.ndarray:
    lag = np.arange(STEPS_PER_CLIP)[:, None] - np.arange(STEPS_PER_CLIP)
    tail = np.where((lag > 0) & (lag < 60), np.exp(-np.clip(lag, 0, 60) / random.uniform(0.7, 5)), 0)
    return np.asarray(clip + 10 ** random.uniform(-1.5, 0.3) * tail.astype("f4") @ clip, "f4")


def example(
    speech: list[list[np.ndarray]], other: list[list[np.ndarray]], hiss: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    clip, labels = np.zeros((STEPS_PER_CLIP, BINS), "f4"), np.zeros(STEPS_PER_CLIP, bool)
    if random.random() < 0.55:
        clip, labels = stretch(speech[random.integers(len(speech))], random.choice([30, 100, 280]))
        # Short pauses are part of speech.
        labels = ~spread(~spread(labels, 6), 5)
        clip = reverberate(clip) if random.random() < 0.35 else clip
        # As a compressor or clipping does.
        clip = clip * (clip.sum(1, keepdims=True) + 1e-3) ** -random.choice([0, 0, 0, 0.4, 0.7])
    for chance in [0.6 if labels.any() else 0.9, 0.1]:
        if random.random() < chance:
            sound = stretch(other[random.integers(len(other))], random.choice([1, 1, 200]))[0]
            clip = clip + sound * 10 ** random.triangular(-3, 0, 0.5)
    if random.random() < 0.6:
        noise = hiss[random.integers(len(hiss) - STEPS_PER_CLIP) :][:STEPS_PER_CLIP]
        noise = noise * colour() * CENTRES ** -random.uniform(0, 2.2)
        swell = np.interp(np.arange(STEPS_PER_CLIP), np.linspace(0, STEPS_PER_CLIP, 6), random.normal(size=6))
        noise = noise / noise.sum(1).mean() * 10 ** (random.choice([0, 0, 0.5]) * swell[:, None])
        clip = clip + noise * 10 ** random.triangular(-5, -0.5, 0.3)
    clip = clip * 10 ** random.uniform(-4, 2)
    if random.random() < 0.2:
        # The recording ends, and digital silence follows.
        end = random.integers(30, STEPS_PER_CLIP)
        clip[end:], labels[end:] = 0, False
    return features(clip), labels


def features(clip: np.ndarray) -> np.ndarray:
    """Levels below the recent peak, so that faint speech counts as much as loud."""
    levels = np.log10(np.maximum(clip, 10**SILENCE))
    levels[:, :RUMBLE] = SILENCE
    fall = DECAY * np.arange(len(levels))
    peak = np.maximum.accumulate(levels.max(1) + fall) - fall
    return np.asarray(np.maximum(levels - peak[:, None], -RANGE) * (2 / RANGE) + 1, "f4").T


def logits(layers: list[Any], x: Any) -> Any:
    x = layers[0](x)
    for layer in layers[1:-1]:
        x = x + layer(x).relu()
    return layers[-1](x)[:, 0]


def train(speech: list[list[np.ndarray]], other: list[list[np.ndarray]], steps: int) -> list[Any]:
    torch.manual_seed(0)
    inner = [torch.nn.Conv1d(WIDTH, WIDTH, 3, dilation=d, padding=d) for d in DILATIONS]
    layers = [torch.nn.Conv1d(BINS, WIDTH, 1), *inner, torch.nn.Conv1d(WIDTH, 1, 1)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    optimiser = torch.optim.AdamW(parameters, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.1)
    hiss, mean = powers(random.normal(size=120 * RATE)), 0.0
    for step in range(1, steps + 1):
        batch = zip(*(example(speech, other, hiss) for _ in range(BATCH)), strict=True)
        x, labels = (torch.from_numpy(np.stack(part)).float() for part in batch)
        # Whisper still hears a voice that is missed, but invents text for one that is not there.
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits(layers, x), labels, 3 - 2 * labels)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimiser.step()
        schedule.step()
        mean += loss.item() / 200
        if step % 200 == 0:
            print(f"step {step}: loss {mean:.3f}", flush=True)
            mean = 0.0
    return layers


def save(layers: list[Any]) -> None:
    """Each layer's weights by tap, input and output, then its biases, as little-endian f16."""
    parts = []
    for layer in layers:
        layer.requires_grad_(False).half().float()
        parts += [layer.weight.permute(2, 1, 0).flatten(), layer.bias]
    torch.cat(parts).numpy().astype("<f2").tofile(ROOT / "crates/media/src/sound/vad.f16")
    # The test makes the same levels.
    step, band = np.ogrid[:150, :BINS]
    levels = 3 * np.sin(step / 2) * np.cos(band * (0.9 + step / 300)) - band / 20
    expected = logits(layers, torch.from_numpy(features(10**levels))[None])[0].tolist()
    (ROOT / "tests/fixtures/vad.json").write_text(json.dumps([round(logit, 3) for logit in expected]) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="a folder for the packages, which take 3 GB")
    parser.add_argument("--steps", type=int, default=12_000)
    options = parser.parse_args()
    speech, effects, music = (
        [recordings(package, pattern, options.cache) for package, pattern in packages.items()]
        for packages in (SPEECH, EFFECTS, MUSIC)
    )
    # The two games have dozens of speakers, and Asterisk has one for each language.
    speech += [speech[0], speech[0], speech[1], list(synthetic_speech())]
    # Music is what is hardest to tell from speech.
    tunes = [[track for package in music for track in package]] * 10
    save(train(speech, [*effects, *tunes, *[list(synthetic_tones())] * 2], options.steps))


if __name__ == "__main__":
    main()
