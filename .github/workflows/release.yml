name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    name: ${{ matrix.platform.target }}, Python ${{ matrix.python }}
    strategy:
      fail-fast: false
      matrix:
        # The first wheel serves every later Python that has the GIL.
        python: ["3.11", "3.14t"]
        platform:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu, libc: "2_28" }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu, libc: "2_28" }
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-musl, libc: musllinux_1_2 }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl, libc: musllinux_1_2 }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: macos-15, target: aarch64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.platform.runner }}
    timeout-minutes: 180
    env:
      PYTHON: ${{ matrix.python }}
    steps:
      - name: Keep the line endings of the tests' files
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        id: python
        with:
          python-version: ${{ matrix.python }}
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.platform.target }}
          manylinux: ${{ matrix.platform.libc || 'auto' }}
          # On Linux the build is in a container, which has other Pythons than the runner.
          args: >-
            --release --locked --out dist --interpreter
            ${{ matrix.platform.libc && format('python{0}', matrix.python) || 'python' }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform.target }}-${{ matrix.python }}
          path: dist
      - name: Run the tests on the wheel
        if: ${{ !endsWith(matrix.platform.target, 'musl') }}
        shell: bash
        env:
          PYTHON: ${{ steps.python.outputs.python-path }}
        run: |
          python -m pip install --constraint requirements.lock uv
          .ci/platforms/test-release-wheel "$PYTHON"
      # Not as root, which in a container may not mount what the tests would then ask for.
      - name: Run the tests on the wheel, on Alpine
        if: ${{ endsWith(matrix.platform.target, 'musl') }}
        run: |
          docker run --rm --init --env PYTHON --volume "$PWD:/source:ro" ghcr.io/astral-sh/uv:alpine sh -ec '
            apk add bash build-base coreutils curl git procps su-exec tar tzdata
            adduser -D tester
            cp -r /source /home/tester/stowq
            chown -R tester /home/tester
            su-exec tester /home/tester/stowq/.ci/platforms/test-release-wheel "$PYTHON"'

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist

  draft:
    if: github.ref_type == 'tag'
    needs: [wheel, sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - name: Attach the files to a draft release
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
