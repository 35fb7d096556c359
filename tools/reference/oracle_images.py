#!/usr/bin/env python3
"""Write small image models as recipes, and what diffusers and spandrel compute from them in f32.

    oracle_images.py FIXTURES

FIXTURES/images/models            the models, with their weights as recipes; see recipes.py
FIXTURES/images/cases.json        each case's request, and what was measured of the reference itself
FIXTURES/images/CASE.png          the picture
FIXTURES/images/CASE.safetensors  embeddings (the rows that cases.json lists), sigmas (of the steps that
                                  run, and the last one), latents (after each step), pixels (of 65535)
"""

import argparse
import inspect
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from image_models import DIFFUSERS, TRANSFORMERS, Builder
from image_recipes import Recipes
from oracle import Json, Tensors, write_json, write_tensors
from PIL import Image, ImageDraw, ImageFilter
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

PROMPT = "A lighthouse on 3 mossy rocks at dawn, it's drawn in ink."
WIDTH, HEIGHT, STEPS = 112, 80, 4
PIXEL_LIMIT = 0.4  # The tests' limit on the mean error, in levels of 255.
MAX_CLIPPED = 0.05
LARGE = 1e6

INIT: Json = {"init": "init.png"}
INPAINT = INIT | {"mask": "mask.png"}
# What a case leaves out is the pipeline's default. Its model is the longest start of its name that is one.
CASES: dict[str, Json] = {
    "flux2-klein": {},
    "flux2-klein-edit": {"references": ["input-0.png", "input-1.png"]},
    "flux2-klein-edit-odd": {"references": ["input-odd.png"], "steps": 2},
    "flux2-klein-init": INIT,
    "flux2-klein-inpaint": INPAINT,
    "flux2-klein-inpaint-reference": INPAINT | {"references": ["input-1.png"], "strength": 0.5},
    "flux2-klein-base": {},
    "flux2-klein-files": {},
    "flux2-klein-k-quants": {
        "steps": 2,
        "transformer": "flux-2-klein-Q4_K_M.gguf",
        "text_encoder": "Qwen3-Q8_0.gguf",
        "vae": "vae.safetensors",
    },
    "flux2-klein-single": {
        "references": ["input-1.png"],
        "steps": 2,
        "transformer": "flux-2-klein.safetensors",
        "text_encoder": "qwen3.safetensors",
        "vae": "ae.safetensors",
        "tokenizer": "tokenizer.json",
    },
    "flux2-klein-large": {"references": ["input-1.png"], "steps": 2},
    "z-image": {},
    "z-image-guidance": {"guidance": 2.5, "negative_prompt": "blurry", "steps": 3},
    "z-image-init": INIT,
    "z-image-inpaint": INPAINT,
    "z-image-files": INIT
    | {"transformer": "z-image-turbo-Q8_0.gguf", "text_encoder": "Qwen3-Q8_0.gguf", "vae": "ae.safetensors"},
    "z-image-large": INIT,
}
FLUX_INIT_STRENGTH = 0.6

# The modules at whose input each kind of activation is measured, or at whose output for values.
RESIDUAL, VALUES, FEED_FORWARD = "residual", "attention values", "feed-forward"
VAE_PROBES = {RESIDUAL: "conv_norm_out", VALUES: "to_v", FEED_FORWARD: "norm2"}
PROBES = {
    "text_encoder": {RESIDUAL: "input_layernorm", VALUES: "v_proj", FEED_FORWARD: "down_proj"},
    "transformer": {RESIDUAL: "norm_out|norm_final", VALUES: "to_v", FEED_FORWARD: "linear_out|w2"},
    "vae.encoder": VAE_PROBES,
    "vae.decoder": VAE_PROBES,
}


def blobs(width: int, height: int) -> Image.Image:
    """Smooth colours with fine grain on top."""
    smooth = nn.functional.interpolate(torch.rand(1, 3, 5, 6), (height, width), mode="bilinear")
    pixels = 0.8 * smooth[0].permute(1, 2, 0) + 0.2 * torch.rand(height, width, 3)
    return Image.fromarray((255 * pixels).byte().numpy())


def write_inputs(out: Path) -> None:
    sizes = {"input-0": (96, 64), "input-1": (64, 80), "input-odd": (91, 70), "init": (WIDTH, HEIGHT)}
    for name, size in sizes.items():
        blobs(*size).save(out / f"{name}.png")
    # Edges in the middle of a 16-pixel patch give Flux's mask fractions. The greys lie either side of a half.
    mask = Image.new("L", (WIDTH, HEIGHT))
    draw = ImageDraw.Draw(mask)
    draw.rectangle((24, 8, 71, 55), fill=255)
    draw.ellipse((60, 35, 105, 77), fill=150)
    draw.rectangle((0, 60, 40, 79), fill=100)
    mask.save(out / "mask.png")
    small = blobs(75, 45)
    alpha = Image.new("L", small.size, 40)
    ImageDraw.Draw(alpha).ellipse((6, 4, 60, 40), fill=255)
    alpha = alpha.filter(ImageFilter.GaussianBlur(1.5))
    ImageDraw.Draw(alpha).rectangle((50, 10, 74, 25), fill=0)
    small.putalpha(alpha)
    small.save(out / "small.png")
    for family, channels, side in [("flux2-klein", 128, 16), ("z-image", 16, 8)]:
        noise = torch.randn(1, channels, HEIGHT // side, WIDTH // side)
        write_tensors(out / f"{family}-noise.safetensors", {"latents": noise})


def recast(pipeline: Any, kind: Any) -> Any:
    distilled = {"is_distilled": pipeline.config.is_distilled} if "is_distilled" in pipeline.config else {}
    return kind(**pipeline.components, **distilled)


def flux_from_init(pipeline: Any, init: Image.Image, noise: Tensor, steps: int) -> Json:
    """diffusers has no such pipeline for klein, so this starts the plain one as its inpainting starts."""
    inpaint = recast(pipeline, DIFFUSERS.Flux2KleinInpaintPipeline)
    sigmas = np.linspace(1.0, 1 / steps, steps)
    mu = sys.modules[type(pipeline).__module__].compute_empirical_mu(noise[0, 0].numel(), steps)
    inpaint.scheduler.set_timesteps(sigmas=sigmas, mu=mu)
    times, kept = inpaint.get_timesteps(steps, FLUX_INIT_STRENGTH, "cpu")
    encoded = inpaint._encode_vae_image(inpaint.image_processor.preprocess(init), None)
    return {"latents": inpaint.scheduler.scale_noise(encoded, times[:1], noise), "sigmas": sigmas[-kept:]}


def plan(pipeline: Any, case: Json, out: Path, noise: Tensor) -> tuple[Any, Json]:
    """The pipeline for the case's mode, and its arguments."""
    references = [Image.open(out / name) for name in case.get("references", [])]
    arguments: Json = {key: case[key] for key in ("prompt", "negative_prompt", "strength") if key in case}
    arguments |= {"width": case["width"], "height": case["height"], "num_inference_steps": case["steps"]}
    pictures: Json = {
        argument: Image.open(out / case[key])
        for key, argument in [("init", "image"), ("mask", "mask_image")]
        if key in case
    }
    if isinstance(pipeline, DIFFUSERS.ZImagePipeline):
        kinds = [DIFFUSERS.ZImagePipeline, DIFFUSERS.ZImageImg2ImgPipeline, DIFFUSERS.ZImageInpaintPipeline]
        arguments["guidance_scale"] = case.get("guidance", 0.0)
        return recast(pipeline, kinds[len(pictures)]), arguments | pictures
    arguments["guidance_scale"] = 1.0 if pipeline.config.is_distilled else 4.0
    if "mask" in case:
        pictures |= {"image_reference": references or None}
        return recast(pipeline, DIFFUSERS.Flux2KleinInpaintPipeline), arguments | pictures
    if "init" in case:
        return pipeline, arguments | flux_from_init(pipeline, pictures["image"], noise, case["steps"])
    return pipeline, arguments | {"image": references or None}


def run(pipeline: Any, case: Json, out: Path) -> Tensors:
    noise = load_file(out / case["noise"])["latents"]
    pipeline, arguments = plan(pipeline, case, out, noise)
    states: list[Json] = []

    def record(_pipeline: Any, _step: int, _time: Tensor, state: Json) -> Json:
        states.append(dict(state))
        return state

    def given_noise(shape: tuple[int, ...], **_: Any) -> Tensor:
        if tuple(shape) != noise.shape:
            raise RuntimeError(f"the pipeline wants noise of {shape}")
        return noise.clone()

    pipeline.set_progress_bar_config(disable=True)
    with (
        mock.patch.object(inspect.getmodule(pipeline), "randn_tensor", given_noise),
        mock.patch.object(DiagonalGaussianDistribution, "sample", lambda posterior, _: posterior.mode()),
    ):
        pixels = pipeline(
            output_type="np",
            callback_on_step_end=record,
            callback_on_step_end_tensor_inputs=["latents", "prompt_embeds"],
            **arguments,
        ).images[0]
    return {
        "embeddings": states[0]["prompt_embeds"][0],
        "sigmas": pipeline.scheduler.sigmas[-len(states) - 1 :].clone(),
        "latents": torch.stack([state["latents"][0] for state in states]),
        "pixels": torch.from_numpy(pixels),
    }


def modules_of(pipeline: Any, part: str, pattern: str) -> list[Any]:
    root, _, inner = part.partition(".")
    modules = getattr(pipeline, root).get_submodule(inner).named_modules()
    return [module for name, module in modules if re.search(f"({pattern})$", name)]


@contextmanager
def watching_peaks(pipeline: Any) -> Iterator[dict[str, float]]:
    peaks: dict[str, float] = {}

    def watch(label: str) -> Callable[[Any, Any, Tensor], None]:
        def hook(_module: Any, inputs: Any, output: Tensor) -> None:
            peak = float((output if label.endswith(VALUES) else inputs[0]).abs().max())
            peaks[label] = max(peaks.get(label, 0), round(peak))

        return hook

    with ExitStack() as hooks:
        for part, probes in PROBES.items():
            for kind, pattern in probes.items():
                for module in modules_of(pipeline, part, pattern):
                    hooks.enter_context(module.register_forward_hook(watch(f"{part} {kind}")))
        yield peaks


@contextmanager
def rounding_as_f16(pipeline: Any) -> Iterator[None]:
    """Gives the input of every product f16's precision, though not its range."""

    def rounded(_module: Any, inputs: Any) -> Tensor:
        bits: Tensor = inputs[0].contiguous().view(torch.int32)
        return ((bits + 0x1000) & ~0x1FFF).view(torch.float32)

    with ExitStack() as hooks:
        for part in ("text_encoder", "transformer", "vae"):
            for module in modules_of(pipeline, part, ""):
                if isinstance(module, nn.Linear | nn.Conv2d):
                    hooks.enter_context(module.register_forward_pre_hook(rounded))
        yield


def planted_bugs(name: str, pipeline: Any) -> dict[str, AbstractContextManager[Any]]:
    """Mistakes that an implementation could make. Each is in force within its context."""

    @contextmanager
    def scaled(part: str, pattern: str, factor: float) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in modules_of(pipeline, part, pattern):
                hooks.enter_context(module.register_forward_hook(lambda _m, _i, output: output * factor))
            yield

    @contextmanager
    def saturated(part: str) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in modules_of(pipeline, part, PROBES[part][VALUES]):
                hooks.enter_context(module.register_forward_hook(lambda _m, _i, v: v.clamp(-65504, 65504)))
            yield

    if name.endswith("-large"):
        return {f"values of {part} held to f16's range": saturated(part) for part in PROBES}
    if name not in ("flux2-klein", "z-image"):
        return {}
    bugs: dict[str, AbstractContextManager[Any]] = {
        "transformer's attention scores a tenth too high": scaled("transformer", "norm_q", 1.1),
        "decoder's attention averages its keys": scaled("vae.decoder", "to_q", 0),
    }
    if name == "flux2-klein":
        forward = pipeline.text_encoder.forward
        bugs["encoder attends to padding"] = mock.patch.object(
            pipeline.text_encoder, "forward", lambda attention_mask, **rest: forward(**rest)
        )
        bugs["RoPE's theta 10000"] = mock.patch.object(pipeline.transformer.pos_embed, "theta", 10000)
    else:
        zeros = nn.Parameter(torch.zeros_like(pipeline.transformer.x_pad_token))
        bugs["picture padded with zeros"] = mock.patch.object(pipeline.transformer, "x_pad_token", zeros)
    return bugs


def clipped_share(name: str, pixels: Tensor) -> float:
    share = float(((pixels <= 0) | (pixels >= 1)).float().mean())
    if share > MAX_CLIPPED:
        raise RuntimeError(f"{name}: {share:.0%} of the levels are clipped, and would hide errors")
    return round(share, 4)


def save_picture(path: Path, pixels: Tensor, alpha: Image.Image | None = None) -> None:
    picture = Image.fromarray((255 * pixels).round().byte().numpy())
    if alpha:
        picture.putalpha(alpha.resize(picture.size, Image.Resampling.LANCZOS))
    picture.save(path, optimize=True)


def write_case(name: str, pipeline: Any, case: Json, out: Path) -> Json:
    """Returns what cases.json says beside the request."""
    with watching_peaks(pipeline) as peaks:
        tensors = run(pipeline, case, out)
    pixels, embeddings = tensors["pixels"], tensors["embeddings"]
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise RuntimeError(f"{name} is not finite")

    def error_within(context: AbstractContextManager[Any]) -> float:
        with context:
            return round(255 * float((run(pipeline, case, out)["pixels"] - pixels).abs().mean()), 3)

    measured: Json = {
        "clipped_share": clipped_share(name, pixels),
        "levels_off_with_f16_inputs": error_within(rounding_as_f16(pipeline)),
    }
    bugs = {bug: error_within(context) for bug, context in planted_bugs(name, pipeline).items()}
    measured |= {"levels_off_with_bugs": bugs} if bugs else {}
    measured |= {"largest_activations": peaks} if name.endswith("-large") else {}
    print(name, measured, flush=True)
    if measured["levels_off_with_f16_inputs"] > PIXEL_LIMIT / 3:
        raise RuntimeError(f"{name} amplifies rounding")
    if any(error <= PIXEL_LIMIT for error in bugs.values()):
        raise RuntimeError(f"{name} hides a bug")
    if name.endswith("-large") and (len(peaks) < 3 * len(PROBES) or min(peaks.values()) < LARGE):
        raise RuntimeError(f"{name}: activations stay below {LARGE:g}")

    # The prompt has about 56 tokens. Flux pads them to 512.
    count = len(embeddings)
    rows = sorted({row for row in (*range(0, 72, 7), 127, 128, 300, count - 1) if row < count})
    stored = {"embeddings": embeddings[rows], "pixels": (65535 * pixels).round().to(torch.uint16)}
    save_file(
        {key: value.contiguous() for key, value in (tensors | stored).items()}, out / f"{name}.safetensors"
    )
    save_picture(out / f"{name}.png", pixels)
    return {"embedding_count": count, "embedding_rows": rows, "measured": measured}


def write_upscaled(name: str, upscaler: Any, out: Path) -> None:
    small = Image.open(out / "small.png")
    colours = torch.from_numpy(np.array(small)[..., :3]).permute(2, 0, 1) / 255

    def upscaled() -> Any:
        # The network mirrors odd sides to even ones, as Real-ESRGAN does. Its wrapper would pad further.
        return upscaler.model(colours[None])[0].permute(1, 2, 0).clamp(0, 1)

    pixels, inner = upscaled(), upscaler.model.get_submodule("model.1.sub.1.RDB2.conv4")
    with inner.register_forward_hook(lambda _m, _i, output: 0 * output):
        error = 255 * float((upscaled() - pixels).abs().mean())
    print(f"{name}: {clipped_share(name, pixels)} clipped, {error:.2f} levels off without one convolution")
    if error <= PIXEL_LIMIT:
        raise RuntimeError(f"{name} hides a bug")
    save_picture(out / f"{name}.png", pixels, small.getchannel("A"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("fixtures", type=Path)
    out = parser.parse_args().fixtures / "images"
    if out.exists():
        shutil.rmtree(out)
    out.mkdir()
    for library in (TRANSFORMERS, DIFFUSERS):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    torch.set_num_threads(1)  # One order of summation, so the same bytes each time.
    torch.manual_seed(0)
    write_inputs(out)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        builder = Builder(Recipes(out.parent, Path(scratch)))
        for name, scale, dtype in [("esrgan-x4", 4, "F32"), ("esrgan-x2", 2, "F16")]:
            write_upscaled(name, builder.upscaler(name, scale, dtype), out)
        pipelines, cases = builder.generators(), {}
        for name, request in CASES.items():
            model = max((model for model in pipelines if name.startswith(model)), key=len)
            family = "z-image" if name.startswith("z-image") else "flux2-klein"
            case = {"model": model, "prompt": PROMPT, "width": WIDTH, "height": HEIGHT, "steps": STEPS}
            case |= {"noise": f"{family}-noise.safetensors"} | request
            cases[name] = case | write_case(name, pipelines[model], case, out)
        write_json(out / "cases.json", cases)


if __name__ == "__main__":
    main()
