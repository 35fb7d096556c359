name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  CARGO_INCREMENTAL: 0

defaults:
  run:
    shell: bash

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  macos:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - name: Build
        id: build
        run: |
          rustup update --no-self-update stable
          cargo build --locked
          echo "FIXTURES=$(cargo run --locked -p pewter-testing --example fixtures)" >>"$GITHUB_ENV"

      # Each later step tells something of its own, so one failure does not skip the rest.
      - name: Doctor
        run: target/debug/pewter doctor -m HuggingFaceTB/SmolLM2-135M-Instruct

      - name: Build a .metallib for each profile
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          for profile in firepro-d500 intel-uhd630 radeon-5500m apple-m1; do
            target/debug/pewter shaders export -m "$FIXTURES/llama" --gpu-profile "$profile" -o "target/shaders/$profile"
            sh "target/shaders/$profile/build.sh"
          done

      - name: Generate from a .metallib
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          target/debug/pewter shaders export -m "$FIXTURES/llama" -o target/shaders/own
          sh target/shaders/own/build.sh
          generate() {
            target/debug/pewter generate -m "$FIXTURES/llama" --device gpu --temp 0 -n 16 "$@" "Why is the sky blue?"
          }
          generate >target/source.txt
          status=0
          generate --shader-library target/shaders/own/kernels.metallib >target/library.txt 2>target/library.log || status=$?
          cat target/library.log
          warnings=$(grep '^warning:' target/library.log | grep -v 'the reply was cut' || true)
          if [ "$status" != 0 ] || [ -n "$warnings" ]; then exit 1; fi
          cmp target/source.txt target/library.txt

      - name: Test
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        # A hosted runner's virtual GPU lacks the upper tiers, which under CI would be a failure.
        run: env -u CI scripts/test
