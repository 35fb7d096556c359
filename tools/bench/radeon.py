#!/usr/bin/env python3
"""Compile exported MSL for a Radeon 5500M with clang, and print what each kernel takes.

    pewter shaders export -m MODEL --gpu-profile radeon-5500m -o DIR
    radeon.py DIR [--only TEXT] [--assembly OUT]

The compiler is LLVM's for gfx1012, not Apple's. Loads and barriers are counted in the code, so those in a
loop count once. The exit status is 1 if a kernel spills.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "crates/msl/include"
FLAGS = [
    *("-x", "clcpp", f"@{INCLUDE / 'flags'}", f"-I{INCLUDE}"),
    *(
        "--target=amdgcn-amd-amdhsa",
        "-mcpu=gfx1012",
        "-nogpulib",
        "-O3",
        "-ffast-math",
        "-fno-strict-aliasing",
    ),
    # A GPU's own compiler leaves no calls.
    *("-mllvm", "-amdgpu-internalize-symbols", "-mllvm", "-inline-threshold=1000000"),
]
THREAD = "__builtin_amdgcn_workitem_id_x()"
BUILT_INS = {
    "threadgroup_position_in_grid": ", ".join(f"__builtin_amdgcn_workgroup_id_{axis}()" for axis in "xyz"),
    "thread_position_in_threadgroup": ", ".join(f"__builtin_amdgcn_workitem_id_{axis}()" for axis in "xyz"),
    "thread_index_in_threadgroup": THREAD,
    "simdgroup_index_in_threadgroup": f"(uint)__builtin_amdgcn_readfirstlane({THREAD} / 32)",
    "thread_index_in_simdgroup": f"{THREAD} % 32",
    "threads_per_simdgroup": "32",
}
LOAD_BYTES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


@dataclass
class Usage:
    threads: int
    vector_registers: int
    scalar_registers: int
    spills: int
    scratch_bytes: int
    threadgroup_bytes: int
    barriers: int
    loads: Counter[int]


def launchable(msl: str, threads: int) -> str:
    """The kernel, with its built-in arguments turned into local variables."""
    head, rest = msl.split("kernel void ")
    name, rest = rest.split("(\n", 1)
    arguments, body = rest.split("\n) {\n", 1)
    buffers, variables = [], []
    for argument in arguments.split(",\n"):
        declaration, attribute = argument.strip().removesuffix("]]").split(" [[")
        if attribute.startswith("buffer"):
            # Metal lets no buffer that a kernel writes overlap another.
            buffers.append(declaration.replace("&", "& __restrict"))
        else:
            variables.append(f"{declaration} = {{{BUILT_INS[attribute]}}};")
    size = f"__attribute__((amdgpu_flat_work_group_size({threads}, {threads})))"
    return f"{head}{size} kernel void {name}({', '.join(buffers)}) {{\n{' '.join(variables)}\n{body}"


def measure(assembly: str, threads: int) -> Usage:
    def field(name: str) -> int:
        return int(re.findall(rf"\.{name}: +(\d+)", assembly)[0])

    widths = re.findall(r"^\s*global_load_[us]?(byte|short|dword(?:x\d)?)", assembly, re.M)
    return Usage(
        threads=threads,
        vector_registers=field("vgpr_count"),
        scalar_registers=field("sgpr_count"),
        spills=field("vgpr_spill_count"),
        scratch_bytes=field("private_segment_fixed_size"),
        threadgroup_bytes=field("group_segment_fixed_size"),
        barriers=len(re.findall(r"^\s*s_barrier", assembly, re.M)),
        loads=Counter(LOAD_BYTES[width] for width in widths),
    )


def main() -> int:
    found = (shutil.which(name) for name in ["clang", *(f"clang-{version}" for version in range(19, 29))])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="what `pewter shaders export` wrote")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the kernels whose label has this")
    parser.add_argument("--assembly", type=Path, metavar="OUT", help="a folder for each kernel's assembly")
    parser.add_argument(
        "--clang", default=os.environ.get("PEWTER_TEST_CLANG") or next(filter(None, found), None)
    )
    arguments = parser.parse_args()
    if not arguments.clang:
        parser.error("no clang was found; name one of version 19 or later with --clang")
    manifest = json.loads((arguments.folder / "manifest.json").read_text())
    kernels = sorted((k["label"], k["file"], k["workgroup_size"]) for k in manifest["kernels"])
    kernels = [kernel for kernel in kernels if arguments.only in kernel[0]]
    if manifest["target"] != "msl" or not kernels:
        parser.error(f"{arguments.folder} has no such kernels in MSL")

    def compile_kernel(kernel: tuple[str, str, list[int]]) -> tuple[str, Usage]:
        _, file, [x, y, z] = kernel
        msl = (arguments.folder / file).read_text()
        command = [arguments.clang, *FLAGS, "-S", "-o", "-", "-"]
        source = launchable(msl, x * y * z)
        assembly = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
        if arguments.assembly:
            arguments.assembly.mkdir(parents=True, exist_ok=True)
            (arguments.assembly / file).with_suffix(".s").write_text(assembly)
        uses = "matrix" if "simdgroup_load" in msl else "simd" if "metal::simd_" in msl else "-"
        return uses, measure(assembly, x * y * z)

    print(f"{'kernel':44} hash   uses   threads vgprs sgprs spills scratch threadgroup barriers global loads")
    spilling = 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (label, file, _), (uses, usage) in zip(kernels, pool.map(compile_kernel, kernels), strict=True):
            widths = ", ".join(f"{count} of {width} B" for width, count in sorted(usage.loads.items()))
            print(
                f"{label:44} {file.split('_')[1][:6]} {uses:6} {usage.threads:7} {usage.vector_registers:5} "
                f"{usage.scalar_registers:5} {usage.spills:6} {usage.scratch_bytes:7} "
                f"{usage.threadgroup_bytes:11} {usage.barriers:8} {usage.loads.total()}: {widths}",
                flush=True,
            )
            spilling += usage.spills > 0
    print(f"{spilling} of {len(kernels)} kernels spill")
    return int(spilling > 0)


if __name__ == "__main__":
    sys.exit(main())
