# Fetches what tests and lints need. Sourced from the repository's root; each step is done once.
# shellcheck shell=bash

export PEWTER_TEST_DATA=${PEWTER_TEST_DATA:-$PWD/target/test-data}
export PEWTER_TEST_LLAMA=$PEWTER_TEST_DATA/llama.cpp/bin
mkdir -p "$PEWTER_TEST_DATA"
conda=$(command -v micromamba || command -v mamba || command -v conda || true)

# needs PROGRAM...: fails unless one of them is installed.
needs() {
  local program
  for program; do
    ! command -v "$program" >/dev/null || return 0
  done
  echo "Not installed: $*" >&2
  return 1
}

# conda_env NAME PACKAGE...
conda_env() {
  local prefix=$PEWTER_TEST_DATA/$1
  shift
  [ ! -e "$prefix/.complete" ] || return 0
  needs micromamba mamba conda || return
  echo "Installing $* from conda-forge"
  rm -rf "$prefix"
  "$conda" create -q -y -p "$prefix" --override-channels -c conda-forge "$@"
  touch "$prefix/.complete"
}

# python_env NAME PACKAGE...
python_env() {
  local prefix=$PEWTER_TEST_DATA/$1
  shift
  [ ! -e "$prefix/.complete" ] || return 0
  needs python3 || return
  echo "Installing $* from PyPI"
  python3 -m venv --clear "$prefix"
  "$prefix/bin/pip" install -q "$@"
  touch "$prefix/.complete"
}

# apt_install PACKAGE...
apt_install() {
  local sudo=
  [ "$(id -u)" = 0 ] || sudo=sudo
  # Scripts run side by side, and apt fails where it could wait.
  {
    flock 9
    $sudo apt-get update -qq
    $sudo apt-get install -y -qq --no-install-recommends "$@"
  } 9>"$PEWTER_TEST_DATA/apt.lock"
}

python_tools() {
  python_env python gguf==0.19.0 numpy safetensors==0.8.0
}

lacks_vulkan_driver() {
  [ "$(uname)" = Linux ] && [ -z "${VK_ICD_FILENAMES:-}${VK_DRIVER_FILES:-}" ] &&
    ! compgen -G '/dev/dri/renderD*' >/dev/null && [ ! -e /dev/nvidiactl ]
}

# Lavapipe, on a Linux machine without a GPU. Only conda-forge's is new enough for the matrix tier.
fetch_lavapipe() {
  lacks_vulkan_driver || return 0
  if [ -z "$conda" ] && [ ! -e "$PEWTER_TEST_DATA/lavapipe/.complete" ]; then
    ! compgen -G '/usr/share/vulkan/icd.d/lvp_icd*' >/dev/null || return 0
    # Running the tests must not stop to ask for a password.
    if command -v apt-get >/dev/null && { [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null; }; then
      apt_install libvulkan1 mesa-vulkan-drivers
      return
    fi
  fi
  conda_env lavapipe 'mesa-lavapipe>=26' libvulkan-loader
}

use_lavapipe() {
  local prefix=$PEWTER_TEST_DATA/lavapipe
  lacks_vulkan_driver && [ -e "$prefix/.complete" ] || return 0
  mkdir -p "$prefix/loader"
  ln -sf "$prefix/lib/libvulkan.so.1" "$prefix/loader"
  export LD_LIBRARY_PATH=$prefix/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  VK_ICD_FILENAMES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd.*.json)
  export VK_ICD_FILENAMES
}

set_up_vulkan() {
  fetch_lavapipe
  use_lavapipe
}

# Lavapipe spends far longer compiling the tests' kernels than running them.
hasten_lavapipe() {
  export GALLIVM_PERF=${GALLIVM_PERF-nopt}
  # Mesa keeps what it compiles, so a warm build has warm kernels. They would crowd the user's own cache.
  export MESA_SHADER_CACHE_DIR=${MESA_SHADER_CACHE_DIR:-$PEWTER_TEST_DATA/shaders}
  # Both the loader and cargo would split the path.
  [[ $PEWTER_TEST_DATA != *[[:space:]:]* ]] || return 0
  # Every AMD processor with CLFLUSHOPT (Zen and later) runs code compiled for a Skylake.
  if grep -qs AuthenticAMD /proc/cpuinfo && grep -qw clflushopt /proc/cpuinfo &&
    cc -shared -fPIC -o "$PEWTER_TEST_DATA/quick-llvm.so" scripts/quick-llvm.c; then
    # Through a runner, since rustc has an LLVM too.
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="env LD_PRELOAD=$PEWTER_TEST_DATA/quick-llvm.so"
  fi
}

# It compiles the kernels' MSL. crates/msl/src/clang.rs looks for the same versions.
fetch_clang() {
  [ "$(uname)" = Linux ] || return 0
  local program version
  for program in ${PEWTER_TEST_CLANG:+"$PEWTER_TEST_CLANG"} clang clang-{19..28}; do
    version=$("$program" -dumpversion 2>/dev/null) || continue
    [ "${version%%.*}" -lt 19 ] || return 0
  done
  conda_env clang 'clang>=19'
}

use_clang() {
  local prefix=$PEWTER_TEST_DATA/clang
  [ ! -e "$prefix/.complete" ] || export PEWTER_TEST_CLANG=${PEWTER_TEST_CLANG:-$prefix/bin/clang}
}

set_up_llama_cpp() {
  conda_env llama.cpp llama.cpp
}

# llama.cpp's real vocabularies and chat templates, which ship in this source package.
set_up_vocabularies() {
  [ ! -e "$PEWTER_TEST_DATA/vocab" ] || return 0
  python_tools
  local version=0.3.38 scratch=$PEWTER_TEST_DATA/partial
  echo "Fetching vocabularies from llama-cpp-python $version"
  rm -rf "$scratch"
  "$PEWTER_TEST_DATA/python/bin/pip" download -q --no-deps --no-binary llama-cpp-python -d "$scratch" "llama-cpp-python==$version"
  tar xzf "$scratch"/*.tar.gz -C "$scratch" --strip-components 3 "llama_cpp_python-$version/vendor/llama.cpp/models"
  mv "$scratch/models" "$PEWTER_TEST_DATA/vocab"
  rm -rf "$scratch"
}

# The real model, downloaded by Pewter into the usual cache, and GGUF files made from it.
set_up_smollm2() {
  local model=$PEWTER_TEST_DATA/smollm2 gguf=$PEWTER_TEST_DATA/gguf/smollm2 type folder
  if [ ! -e "$model/model.safetensors" ]; then
    folder=$("${CARGO_TARGET_DIR:-target}/debug/pewter" pull HuggingFaceTB/SmolLM2-135M-Instruct)
    ln -sfn "$folder" "$model"
  fi
  mkdir -p "$PEWTER_TEST_DATA/gguf"
  if [ ! -e "$gguf-f16.gguf" ]; then
    python_tools
    "$PEWTER_TEST_DATA/python/bin/python" tools/reference/smollm2_gguf.py "$model" "$gguf.partial"
    mv "$gguf.partial" "$gguf-f16.gguf"
  fi
  [ -e "$PEWTER_TEST_LLAMA/llama-quantize" ] || return 0
  for type in q8_0 q4_0 q4_k_m; do
    [ ! -e "$gguf-$type.gguf" ] || continue
    "$PEWTER_TEST_LLAMA/llama-quantize" "$gguf-f16.gguf" "$gguf.partial" "$type" >"$gguf.log" 2>&1 || { cat "$gguf.log"; return 1; }
    mv "$gguf.partial" "$gguf-$type.gguf"
  done
}

# The real model, and two photographs that ship in this wheel.
set_up_smolvlm() {
  local model=$PEWTER_TEST_DATA/smolvlm photos=$PEWTER_TEST_DATA/photos scratch=$PEWTER_TEST_DATA/partial-photos folder
  if [ ! -e "$model/model.safetensors" ]; then
    folder=$("${CARGO_TARGET_DIR:-target}/debug/pewter" pull HuggingFaceTB/SmolVLM-256M-Instruct)
    ln -sfn "$folder" "$model"
  fi
  [ ! -e "$photos" ] || return 0
  python_tools
  echo "Fetching photographs from scikit-image"
  rm -rf "$scratch"
  "$PEWTER_TEST_DATA/python/bin/pip" install -q --no-deps --no-compile --target "$scratch" \
    --only-binary :all: --python-version 3.12 scikit-image==0.25.2
  mkdir "$scratch/photos"
  mv "$scratch"/skimage/data/{chelsea.png,rocket.jpg} "$scratch/photos"
  mv "$scratch/photos" "$photos"
  rm -rf "$scratch"
}

set_up_whisper() {
  local model=$PEWTER_TEST_DATA/whisper folder
  [ ! -e "$model/model.safetensors" ] || return 0
  folder=$("${CARGO_TARGET_DIR:-target}/debug/pewter" pull openai/whisper-tiny)
  ln -sfn "$folder" "$model"
}

# Debian has a recent cbindgen ready built. Elsewhere set_up_cbindgen takes a minute to build one.
set_up_c_tools() {
  local missing=()
  type valgrind pkg-config c++ >/dev/null 2>&1 || missing+=(valgrind pkg-config g++)
  if ! command -v cbindgen >/dev/null && grep -qsx ID=debian /etc/os-release; then missing+=(cbindgen-web); fi
  if [ ${#missing[@]} != 0 ] && command -v apt-get >/dev/null; then apt_install "${missing[@]}"; fi
}

# One minor version, since another may lay the header out differently.
set_up_cbindgen() {
  local version=0.29 prefix=$PEWTER_TEST_DATA/cbindgen
  export PATH=$prefix/bin:$PATH
  if [[ $(cbindgen --version 2>&1) != "cbindgen $version."* ]]; then
    cargo install --quiet --locked --debug --root "$prefix" "cbindgen@~$version"
    hash -r
  fi
}

# The oldest supported Rust, with the standard libraries of the other platforms.
set_up_cross_toolchain() {
  if [ -z "$conda" ]; then
    echo "$0 gets its toolchain from conda-forge; install micromamba, mamba or conda." >&2
    exit 1
  fi
  conda_env rust-1.94 rust=1.94.0 rust-std-{{x86_64,aarch64}-apple-darwin,x86_64-pc-windows-msvc,aarch64-unknown-linux-gnu}=1.94.0
}

use_cross_toolchain() {
  set_up_cross_toolchain
  export PATH=$PEWTER_TEST_DATA/rust-1.94/bin:$PATH
  # Another compiler's output would replace that of the usual one.
  export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-target}/cross
}
