"""Hold Pewter's image generation against diffusers on the same model, and print one Markdown table.

command    the wall clock and peak GPU memory of a whole `pewter image`; it goes first, to meet cold caches
speed      the text encoder, one transformer step and the VAE's decoder in bf16, beside `pewter bench`
agreement  a picture from saved noise against diffusers' in f32, with diffusers' own error in bf16 for scale

diffusers runs first, on CUDA if there is one, in a process that ends before Pewter starts. A part that fails
leaves gaps in the table and makes the exit status 1. Arguments after `--` go to every Pewter command.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from peer import output_of
from PIL import Image

Figures = dict[str, float]

PARTS = ["command", "speed", "agreement"]
PROMPT = "A lighthouse on 3 mossy rocks at dawn, it's drawn in ink."
# The pipelines cut it to 512 tokens.
LONG_PROMPT = " ".join([PROMPT] * 50)
STEPS = 4
GPU_MEMORY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def sides(size: str) -> tuple[int, int]:
    width, height = map(int, size.split("x"))
    return width, height


def agreement_of(picture: Path, reference: Path) -> Figures:
    ours, theirs = (np.asarray(Image.open(path).convert("RGB"), np.int16) for path in (picture, reference))
    if ours.shape != theirs.shape:
        sys.exit(f"{picture} has the shape {ours.shape}, but {reference} has {theirs.shape}")
    errors = np.abs(ours - theirs)
    return {
        "mean error, levels": float(errors.mean()),
        "largest error, levels": float(errors.max()),
        "clipped pixels, %": 100 * float(np.isin(ours, (0, 255)).any(axis=2).mean()),
        "standard deviation, levels": float(ours.std(axis=(0, 1)).mean()),
    }


@cache
def load_pipeline(folder: Path) -> Any:
    import diffusers
    import torch
    import transformers

    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
    pipeline.set_progress_bar_config(disable=True)
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    note(f"diffusers {diffusers.__version__} and PyTorch {torch.__version__} on {name}")
    return pipeline


def is_z_image(pipeline: Any) -> bool:
    return type(pipeline).__name__ == "ZImagePipeline"


def generate(pipeline: Any, prompt: str, size: str, steps: int, **arguments: Any) -> Any:
    width, height = sides(size)
    if is_z_image(pipeline):
        arguments["guidance_scale"] = 0.0
    return pipeline(prompt=prompt, width=width, height=height, num_inference_steps=steps, **arguments).images


def median_milliseconds(work: Callable[..., Any], call: Any, repetitions: int) -> float:
    import torch

    times = []
    for _ in range(1 + repetitions):
        started = time.perf_counter()
        work(*call.args, **call.kwargs)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times[1:])


def diffusers_speed(options: argparse.Namespace) -> Figures:
    """Repeats the calls that the pipeline itself makes."""
    pipeline, figures = load_pipeline(options.folder), {}
    encode, forward, decode = pipeline.encode_prompt, pipeline.transformer.forward, pipeline.vae.decode
    repetitions = max(options.r, 7) if pipeline.device.type == "cuda" else options.r
    for size in options.speed_sizes:
        with (
            mock.patch.object(pipeline.transformer, "forward", wraps=forward) as steps,
            mock.patch.object(pipeline.vae, "decode", wraps=decode) as decodes,
        ):
            generate(pipeline, LONG_PROMPT, size, 1, output_type="pt")
        figures[f"step{size}, ms"] = median_milliseconds(forward, steps.call_args, repetitions)
        figures[f"decode{size}, ms"] = median_milliseconds(decode, decodes.call_args, repetitions)
    unguided = {"do_classifier_free_guidance": False} if is_z_image(pipeline) else {}
    figures["text, ms"] = median_milliseconds(encode, mock.call(LONG_PROMPT, **unguided), repetitions)
    return figures


def write_reference(options: argparse.Namespace) -> None:
    """Leaves the pipeline in f32. Weights stored in bf16 lose nothing on the way."""
    import torch
    from safetensors.torch import save_file
    from torch.nn.attention import SDPBackend, sdpa_kernel

    pipeline, (width, height) = load_pipeline(options.folder), sides(options.size)
    stride = 8 if is_z_image(pipeline) else 16
    shape = (1, pipeline.transformer.config.in_channels, height // stride, width // stride)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    save_file({"latents": noise}, options.keep / "noise.safetensors")

    def write_picture(name: str) -> None:
        pixels = generate(pipeline, PROMPT, options.size, STEPS, latents=noise, output_type="np")
        if not np.isfinite(pixels).all():
            raise RuntimeError(f"{name} is not finite")
        pipeline.numpy_to_pil(pixels)[0].save(options.keep / name, compress_level=1)

    write_picture("bf16.png")
    for module in (pipeline.text_encoder, pipeline.transformer, pipeline.vae):
        module.float()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # The fused attention kernels use tensor cores whatever those flags say.
    with sdpa_kernel(SDPBackend.MATH):
        write_picture("reference.png")


def pewter(options: argparse.Namespace, command: str, *arguments: str | Path) -> str:
    words = [options.pewter, command, "-m", options.folder, *arguments, *options.extra]
    result = output_of(list(map(str, words)), options.timeout)
    if result.stderr.strip():
        note(result.stderr.strip())
    return result.stdout


def pewter_image(options: argparse.Namespace, out: Path, *arguments: str | Path) -> None:
    out.unlink(missing_ok=True)
    pewter(options, "image", PROMPT, "--size", options.size, "--steps", str(STEPS), "-o", out, *arguments)


@contextmanager
def gpu_memory_sampled(figures: Figures) -> Iterator[None]:
    if not shutil.which(GPU_MEMORY[0]):
        note("GPU memory is not measured: nvidia-smi was not found")
        yield
        return
    idle = int(output_of(GPU_MEMORY).stdout)
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([*GPU_MEMORY, "-lms", "50"], stdin=subprocess.DEVNULL, stdout=log) as sampler:
            try:
                yield
            finally:
                sampler.terminate()
        log.seek(0)
        figures["peak GPU memory, MiB"] = max(map(int, log.read().split())) - idle


def pewter_command(options: argparse.Namespace, figures: Figures) -> None:
    def seconds() -> float:
        started = time.perf_counter()
        pewter_image(options, options.keep / "command.png", "--seed", "0")
        return time.perf_counter() - started

    with gpu_memory_sampled(figures):
        figures["first run, s"] = seconds()
        figures["best of two more, s"] = min(seconds(), seconds())


def pewter_speed(options: argparse.Namespace, figures: Figures) -> None:
    sizes = [word for size in options.speed_sizes for word in ("--size", size)]
    rows = json.loads(pewter(options, "bench", *sizes, "-r", str(options.r), "--json"))
    figures |= {f"{row['test']}, ms": row["milliseconds"] for row in rows}
    note(f"Pewter on {rows[0]['device']}")


def pewter_agreement(options: argparse.Namespace, figures: Figures) -> None:
    reference, picture = options.keep / "reference.png", options.keep / "pewter.png"
    if not reference.exists():
        sys.exit("there is no reference; make one from a diffusers folder with --keep, and name it again")
    pewter_image(options, picture, "--latents", options.keep / "noise.safetensors")
    figures |= agreement_of(picture, reference)


class Report:
    def __init__(self, json_file: Path | None) -> None:
        self.json_file = json_file
        self.rows: list[dict[str, Any]] = []
        self.failures: list[str] = []

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
            note(f"{name} took {time.perf_counter() - started:.1f} s")
        except (Exception, SystemExit) as error:
            self.failures.append(name)
            note(f"{name} failed: {error if isinstance(error, SystemExit) else traceback.format_exc()}")

    def add(self, part: str, theirs: Figures, ours: Figures) -> None:
        for measure in theirs | ours:
            peer, own = theirs.get(measure), ours.get(measure)
            self.rows.append({"part": part, "measure": measure, "diffusers": peer, "pewter": own})
            cells = ["" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:.3g}" for x in (peer, own)]
            ratio = f"{own / peer:.2f}" if peer and own and part == "speed" else ""
            print(f"| {part} | {measure} | {cells[0]} | {cells[1]} | {ratio} |", flush=True)
        if self.json_file:
            self.json_file.write_text(
                json.dumps({"rows": self.rows, "failures": self.failures}, indent=2) + "\n"
            )


def diffusers_figures(options: argparse.Namespace, report: Report) -> dict[str, Figures]:
    figures: dict[str, Figures] = {part: {} for part in PARTS}
    reference = options.keep / "reference.png"
    if options.alone or not (options.folder / "model_index.json").exists():
        note(
            "diffusers is not run" + ("" if options.alone else f": {options.folder} has no model_index.json")
        )
    else:
        with ProcessPoolExecutor(1) as process:
            if "speed" in options.only:
                with report.attempt("diffusers' speed"):
                    figures["speed"] = process.submit(diffusers_speed, options).result()
                    note(json.dumps({name: round(value, 1) for name, value in figures["speed"].items()}))
            if "agreement" in options.only and not reference.exists():
                with report.attempt("diffusers' pictures"):
                    process.submit(write_reference, options).result()
    if "agreement" in options.only and reference.exists():
        with report.attempt("diffusers' agreement"):
            figures["agreement"] = agreement_of(options.keep / "bf16.png", reference)
    return figures


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    listed = partial(str.split, sep=",")
    parser.add_argument("folder", type=Path, help="a Flux.2 klein or Z-Image Turbo model")
    parser.add_argument("--pewter", default="target/release/pewter")
    parser.add_argument("--only", type=listed, default=PARTS, help=f"some of {','.join(PARTS)}")
    parser.add_argument(
        "--keep", type=Path, help="a folder for noise and pictures; a reference there is reused"
    )
    parser.add_argument("--alone", action="store_true", help="do not run diffusers")
    parser.add_argument("--size", default="1024x1024", help="for command and agreement")
    parser.add_argument("--speed-sizes", type=listed, default="512x512,1024x1024")
    parser.add_argument("-r", type=int, default=3, help="repetitions for speed; at least 7 for CUDA")
    parser.add_argument("--timeout", type=float, help="the most seconds for each Pewter command")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:split])
    options.extra = words[split + 1 :]
    if unknown := set(options.only) - set(PARTS):
        parser.error(f"{', '.join(sorted(unknown))} is no part; choose from {','.join(PARTS)}")
    if not options.folder.exists():
        parser.error(f"{options.folder} does not exist; shape_image.py writes a model")
    return options


def main() -> None:
    options = parse_options()
    report = Report(options.json)
    measures = {"command": pewter_command, "speed": pewter_speed, "agreement": pewter_agreement}
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        options.keep.mkdir(parents=True, exist_ok=True)
        theirs = diffusers_figures(options, report)
        print("| part | measure | diffusers, bf16 | Pewter | ratio |\n|---|---|--:|--:|--:|", flush=True)
        for part in (part for part in PARTS if part in options.only):
            ours: Figures = {}
            with report.attempt(f"Pewter's {part}"):
                measures[part](options, ours)
            report.add(part, theirs[part], ours)
    if report.failures:
        sys.exit(f"failed: {', '.join(report.failures)}")


if __name__ == "__main__":
    main()
