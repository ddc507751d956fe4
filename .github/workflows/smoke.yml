name: Three systems

on: [push, pull_request]

permissions:
  contents: read

jobs:
  train-resume-sample:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: python -m pip install -r requirements.txt
      # Some hosted Windows runners report AMX, but crash in a bf16 matmul (oneDNN issue 5689).
      - if: runner.os == 'Windows'
        run: echo ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16 >> "$GITHUB_ENV"
        shell: bash
      # On the CPU, as a hosted Mac reports an MPS device that it cannot always use.
      - run: python train_gpt.py --device cpu --n-layer 2 --n-head 2 --n-embd 32 --T 16 --steps 5 --out tiny
      - run: python train_gpt.py --resume tiny --steps 10
      - run: python train_gpt.py --device cpu --init-from tiny --steps 0 --prompt "ROMEO."
