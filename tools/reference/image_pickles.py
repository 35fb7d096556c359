#!/usr/bin/env python3
"""Write one tiny RRDBNet as torch.save does, in each of its containers, and as safetensors.

    image_pickles.py FIXTURES

FIXTURES/images/pickles/zip.pth              as Real-ESRGAN is published: params_ema, beside other params
FIXTURES/images/pickles/legacy.pth           as before PyTorch 1.6, from a model on several GPUs
FIXTURES/images/pickles/views.pth            protocol 4, with parameters that are strided views of one storage
FIXTURES/images/pickles/weights.safetensors  what each of them holds
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

FEATURES = 4
GROWTH = 2


def network() -> nn.Module:
    """The modules of basicsr's RRDBNet with one block. Only their state is wanted."""

    def conv(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3)

    def dense() -> nn.Module:
        widths = [GROWTH] * 4 + [FEATURES]
        return nn.ModuleDict(
            {f"conv{at + 1}": conv(FEATURES + at * GROWTH, out) for at, out in enumerate(widths)}
        )

    body = nn.Sequential(nn.ModuleDict({f"rdb{number}": dense() for number in (1, 2, 3)}))
    tail = {name: conv(FEATURES, FEATURES) for name in ("conv_body", "conv_up1", "conv_up2", "conv_hr")}
    return nn.ModuleDict(
        {"conv_first": conv(3, FEATURES), "body": body, **tail, "conv_last": conv(FEATURES, 3)}
    )


def as_views(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same values in one storage, each with its axes reversed."""
    storage = torch.empty(sum(tensor.numel() for tensor in state.values()))
    parts = storage.split([tensor.numel() for tensor in state.values()])
    views: dict[str, Tensor] = {}
    for (name, tensor), part in zip(state.items(), parts, strict=True):
        view = part.view(tensor.shape[::-1]).permute(*reversed(range(tensor.dim())))
        views[name] = nn.Parameter(view.copy_(tensor))
    return views


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("fixtures", type=Path)
    out = parser.parse_args().fixtures / "images/pickles"
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = network()
    state = model.state_dict()
    save_file(state, out / "weights.safetensors")
    torch.save({"params": network().half().state_dict(), "params_ema": state}, out / "zip.pth")
    wrapped = nn.ModuleDict({"module": model}).state_dict()
    torch.save(wrapped, out / "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save(
        {"iter": 2**40, "loss": 0.5, "state_dict": as_views(state)}, out / "views.pth", pickle_protocol=4
    )


if __name__ == "__main__":
    main()
