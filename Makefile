# Needs Python 3.11 or later, a Rust toolchain and a C compiler. All else goes into .venv*.
# Targets that run a program pass ARGS on to it: make test-python ARGS="tests/queue -k lease"

PYTHON ?= python3
ARGS ?=
COMMIT ?= 63d3c2f

BIN := .venv/bin
BENCH_PYTHON := .venv-bench/bin/python
UV := $(BIN)/uv --quiet
INSTALL := $(UV) pip install --compile-bytecode --constraints requirements.lock
INSTALL_WHEEL := $(INSTALL) --reinstall-package stowq dist/stowq-*.whl
RUST_VERSION := $(shell sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

export PYO3_PYTHON := $(CURDIR)/$(BIN)/python

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo test lint test-rust test-python test-packaging test-floors test-newest-python \
	check-macos format docs bench bench-against bench-growth endurance faults-full wheel lock clean \
	has-python has-rust installed dev bench-env

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

demo: installed ## Kill a producer and a worker in the middle of a job, and lose nothing
	$(BIN)/python docs/examples/hash_files.py $(ARGS)

test: lint test-rust test-python ## The linters, the type checker, and the Rust and Python tests

lint: dev ## Only the linters and the type checker
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows --package stowq._os
	$(BIN)/python -m mypy.stubtest stowq._native
	$(BIN)/lint-imports
	cargo fmt --all --check
	cargo fmt --manifest-path benches/limit/Cargo.toml --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

test-rust: has-rust ## Only the Rust tests
	cargo test --locked --package stowq-core $(ARGS)

test-python: dev ## Only the Python tests
	$(BIN)/pytest --numprocesses 4 --dist worksteal $(ARGS)

# A clone without the history cannot build the last release, and skips the tests against it.
RELEASE_WHEEL := $(shell git cat-file -e 63d3c2f 2>/dev/null && echo target/last-release/dist)

.PHONY: last-release
last-release: $(RELEASE_WHEEL)

target/last-release/dist: | has-rust $(BIN)/uv
	mkdir -p $(@D)
	git archive 63d3c2f | tar --extract --directory $(@D)
	cd $(@D) && $(CURDIR)/$(BIN)/maturin build --locked --strip --out dist

test-packaging: dev last-release ## Install the wheel, the sdist and the git URL; meet release 0.1
	$(BIN)/pytest --numprocesses 3 --dist loadgroup tests/packaging --ignore tests/packaging/test_floors.py $(ARGS)

test-floors: dev ## Test each extra at the lowest versions that pyproject.toml allows
	$(BIN)/pytest --numprocesses 3 --dist worksteal tests/packaging/test_floors.py $(ARGS)

# The tests that meet what differs between Pythons: annotations, asyncio, threads, forks, signals, files.
PYTHON_DEPENDENT := tests/tasks/contract tests/contrib/test_django.py tests/bus/contract/test_sharing.py \
	tests/faults/test_refused_files.py \
	$(patsubst %,tests/tasks/test_%.py,arguments closing contexts conversions decorators definitions \
		lazy_annotations leftovers loading processes)

test-newest-python: wheel ## The tests of the tasks, Django and shared consumers, on the Python at STOWQ_NEWEST_PYTHON
	$(UV) venv --clear --python "$${STOWQ_NEWEST_PYTHON:?name a Python}" .venv-newest
	$(UV) pip install --python .venv-newest --constraints requirements.lock \
		--requirements pyproject.toml --all-extras --group dev dist/stowq-*.whl
	.venv-newest/bin/pytest --numprocesses 4 --dist worksteal \
		-k "not (nats or postgresql or thumbnails)" $(PYTHON_DEPENDENT) $(ARGS)

# A check links nothing, so the override spares zstd-sys its need for Apple's C compiler.
check-macos: has-rust $(BIN)/uv ## Type-check the Rust for macOS; needs that target's standard library
	cargo check --locked --workspace --target aarch64-apple-darwin \
		--config 'target.aarch64-apple-darwin.zstd.rustc-link-lib=["zstd"]'

format: .venv/dev-installed ## Format the Python and the Rust
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt --all

docs: .venv/dev-installed ## Build the documentation into site/
	$(BIN)/python docs/site/gather.py
	$(BIN)/zensical build --clean --strict

faults-full: dev ## The tests with real kills, power cuts and full disks, at full size; needs root
	STOWQ_FULL=1 $(BIN)/pytest -s tests/faults $(ARGS)

# Benchmarks

bench: bench-env ## Race stowq against its peers. ARGS="1 5" picks rows, ARGS=--list lists them
	$(BENCH_PYTHON) -m benches --out target/bench $(ARGS)

bench-growth: bench-env ## Measure growth with processes, message size, backlog, groups and keys
	$(BENCH_PYTHON) -m benches --out target/bench-growth growth $(ARGS)

bench-against: bench-env target/commits/$(COMMIT)/dist ## Race this tree against COMMIT, by default the last release
	$(BENCH_PYTHON) -m benches.against target/commits/$(COMMIT)/dist/*.whl $(ARGS)

target/commits/%/dist: | has-rust $(BIN)/uv
	mkdir -p $(@D)
	git archive $* | tar --extract --directory $(@D)
	cd $(@D) && $(CURDIR)/$(BIN)/maturin build --release --locked --out dist

endurance: bench-env ## Half an hour of work and kills; memory, descriptors and disk must stay flat
	$(BENCH_PYTHON) -m benches --out target/endurance endurance $(ARGS)

# Building

wheel: has-rust $(BIN)/uv ## Build a release wheel into dist/
	rm -f dist/stowq-*.whl
	$(BIN)/maturin build --release --locked --out dist

# Which honker installs depends on the system's C library, so it is left unpinned.
lock: $(BIN)/uv ## Update requirements.lock after a change to pyproject.toml. ARGS=--upgrade
	$(UV) pip compile pyproject.toml --all-extras --group dev --group docs --group bench --group outside \
		--group cross --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock" \
		--no-emit-package honker --output-file requirements.lock $(ARGS)

clean: ## Delete all that these targets have made
	rm -rf .venv .venv-bench dist site target

has-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "stowq needs Python 3.11 or later, and '$(PYTHON)' is missing or older."; \
		echo "Install it, or name another: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	@$(PYTHON) -c 'import ensurepip, venv' 2>/dev/null || { \
		echo "'$(PYTHON)' cannot make virtual environments."; \
		echo "On Debian and Ubuntu: apt install python3-venv"; exit 1; } >&2

has-rust:
	@cargo --version 2>/dev/null | awk '{ split($$2, has, "."); split("$(RUST_VERSION)", needs, ".") } \
		END { exit !(NR && has[2] >= needs[2]) }' || { \
		echo "Building stowq needs Rust $(RUST_VERSION) or later, and 'cargo' is missing or older."; \
		echo "Install it from https://rustup.rs, or run: rustup update"; exit 1; } >&2
	@command -v $(firstword $(CC)) >/dev/null || { \
		echo "Building stowq needs a C compiler, and '$(CC)' is missing."; \
		echo "On Debian and Ubuntu: apt install build-essential"; exit 1; } >&2

$(BIN)/uv: | has-python
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.lock maturin uv

# The tests run on the wheel that users install, so a file that it leaves out is missed here too.
installed: wheel
	$(INSTALL_WHEEL) --python $(BIN)/python

dev: installed .venv/dev-installed

.venv/dev-installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --requirements pyproject.toml --all-extras --group dev --group docs
	touch $@

# The peers stay out of the environment that the tests run in.
bench-env: wheel .venv-bench/installed
	$(INSTALL_WHEEL) --python $(BENCH_PYTHON)

.venv-bench/installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(PYTHON) -m venv --without-pip .venv-bench
	$(INSTALL) --python $(BENCH_PYTHON) --requirements pyproject.toml --all-extras --group bench
	touch $@

.PHONY: test-nats-server nats-full
test-nats-server: dev ## The tests that differ most between versions of the nats-server on PATH
	$(BIN)/pytest --numprocesses 4 --dist worksteal -k "nats and not kafka" tests/format \
		$(patsubst %,tests/nats/test_%.py,commands forward jetstream server_limits) $(ARGS)

nats-full: dev ## Every test on NATS, the slow ones too, with more kills
	STOWQ_SLOW=1 $(BIN)/pytest -k nats tests/queue/contract tests/bus/contract tests/tasks/contract $(ARGS)
	STOWQ_FULL=1 $(BIN)/pytest -s tests/nats $(ARGS)

.PHONY: streams-full
streams-full: dev ## The server under kills, power cuts and schemathesis, at full size; needs root
	STOWQ_FULL=1 $(BIN)/pytest -s tests/streams/test_faults.py tests/streams/test_openapi.py $(ARGS)

# Other frameworks' own tests, which are downloaded. They need redis-server and unshare.

.PHONY: outside test-celery test-dramatiq
outside: dev
	$(INSTALL) --python $(BIN)/python --group outside

test-celery: outside ## Run kombu's and Celery's own tests on Redis and on stowq, and compare
	$(BIN)/python tests/outside/run.py kombu $(ARGS)
	$(BIN)/python tests/outside/run.py celery $(ARGS)

test-dramatiq: outside ## Run Dramatiq's own tests on Redis and on stowq, and compare
	$(BIN)/python tests/outside/run.py dramatiq $(ARGS)

# Other platforms. docs/testing.md says what each target needs.

.PHONY: test-windows test-free-threaded test-portable test-arm test-musl \
	installed-windows installed-free-threaded installed-portable installed-arm installed-musl

PLATFORMS := target/platforms
PYTEST := -m pytest --numprocesses 3 --dist worksteal
standard-library = CARGO_TARGET_$(shell echo $(1) | tr a-z- A-Z_)_RUSTFLAGS="--sysroot $$(.ci/platforms/rust-std $(1))"

WINE := $(PLATFORMS)/wine
WINDOWS := x86_64-pc-windows-gnu
ON_WINDOWS := .ci/platforms/on-windows
WINDOWS_INSTALL := $(UV) pip install --python $(BIN)/python --constraints requirements.lock \
	--target $(WINE)/python/Lib/site-packages --python-platform windows --python-version 3.13

# Wine can make two folders whose names differ only in case, if they race. Windows cannot. The other
# tests that are left out take too long there.
test-windows: dev installed-windows ## The contract suites, kill storms, a worker, commands and the demo under Wine
	$(ON_WINDOWS) $(PYTEST) -p no:cacheprovider --ignore tests/threads \
		-k "not (two_spellings_wins_a_race or thumbnails or come_and_go)" $(ARGS)
	$(ON_WINDOWS) docs/examples/hash_files.py python
	$(BIN)/python $(PYTEST) tests/systems/wine

installed-windows: has-rust $(WINE)/installed
	$(call standard-library,$(WINDOWS)) \
		$(BIN)/maturin build --locked --profile quick --target $(WINDOWS) --out $(WINE)/dist
	cp tests/systems/wine/sitecustomize.py $(WINE)/python/Lib/site-packages
	$(WINDOWS_INSTALL) --no-deps --reinstall $(WINE)/dist/*.whl

$(WINE)/installed: pyproject.toml requirements.lock $(WINE)/wine | $(BIN)/uv
	$(WINDOWS_INSTALL) --requirements pyproject.toml --all-extras --group portable
	touch $@

$(WINE)/wine:
	.ci/platforms/install-wine $(WINE)

test-free-threaded: installed-free-threaded ## The tests with many threads, with no GIL
	$(PLATFORMS)/free-threaded/bin/python $(PYTEST) -W "error:The global interpreter lock" \
		-k "not nats" tests/threads tests/queue/contract tests/queue/test_asyncio.py \
		tests/bus/test_channel.py tests/bus/test_memory.py tests/tasks/contract/test_worker.py \
		$(patsubst %,tests/bus/contract/test_%.py,consumers groups limits publish sharing subscribers) \
		$(ARGS)

test-portable: installed-portable ## A queue and a worker, with only what macOS has too
	$(PLATFORMS)/portable/bin/python -c 'import stowq; assert stowq._native.PORTABLE'
	$(PLATFORMS)/portable/bin/python $(PYTEST) -k "not nats and not uvloop" \
		tests/queue/contract tests/queue/test_asyncio.py tests/bus/contract/test_processes.py \
		tests/tasks/test_fresh_processes.py tests/systems/test_commands.py \
		$(patsubst %,tests/tasks/contract/test_%.py,deploys timeouts worker) $(ARGS)

test-arm: ## The queue's contract and the format's fixtures on ARM64, under qemu
test-musl: ## The same on musl
# The musl Python has no sqlite3, which the fixtures of the tasks and of streams need. Neither
# Python can load the machine's libfaketime, which the test of ages needs.
test-arm test-musl: test-%: installed-%
	$(PLATFORMS)/$*/bin/python $(PYTEST) -k "not (nats or uvloop or passed_its_age)" \
		tests/queue/contract $(wildcard tests/format/test_*.py) tests/format/release_0_1/test_bus.py $(ARGS)

# $(call install-wheel,FOLDER,MATURIN'S OPTIONS,EXTRAS) builds a wheel for the Python in FOLDER.
define install-wheel
	rm -rf $(1)/dist
	$(BUILD_WITH) $(BIN)/maturin build --profile quick --locked --out $(1)/dist $(2)
	$(UV) pip install --python $(1)/bin/python --constraints requirements.lock \
		--reinstall-package stowq "$$(echo $(1)/dist/*.whl)$(3)" \
		anyio attrs httpx hypothesis nats-py pydantic pytest pytest-timeout pytest-xdist uvloop
endef

installed-free-threaded: has-rust $(BIN)/uv $(PLATFORMS)/free-threaded/bin/python
	$(call install-wheel,$(PLATFORMS)/free-threaded,--interpreter $(PLATFORMS)/free-threaded/bin/python)

installed-portable: has-rust $(PLATFORMS)/portable/bin/python
	$(call install-wheel,$(PLATFORMS)/portable,--features portable)
	$(INSTALL) --python $(PLATFORMS)/portable/bin/python --requirements pyproject.toml --all-extras

installed-arm: TARGET := aarch64-unknown-linux-gnu
installed-arm: TAG := manylinux_2_28
installed-musl: TARGET := x86_64-unknown-linux-musl
installed-musl: TAG := musllinux_1_2
installed-arm installed-musl: export CARGO_ZIGBUILD_PYTHON_PATH := $(PYO3_PYTHON)
installed-arm installed-musl: BUILD_WITH = $(call standard-library,$(TARGET))
installed-arm installed-musl: installed-%: has-rust $(BIN)/uv $(PLATFORMS)/%/bin/python
	$(UV) pip install --python $(BIN)/python --constraints requirements.lock --group cross
	$(call install-wheel,$(PLATFORMS)/$*,--zig --target $(TARGET) --compatibility $(TAG),[pure])

$(PLATFORMS)/arm/bin/python $(PLATFORMS)/musl/bin/python: $(PLATFORMS)/%/bin/python:
	.ci/platforms/install-$*-python $(PLATFORMS)/$*

$(PLATFORMS)/free-threaded/bin/python:
	micromamba create --yes --quiet --channel conda-forge --no-pyc \
		--prefix $(CURDIR)/$(PLATFORMS)/free-threaded python-freethreading=3.14

$(PLATFORMS)/portable/bin/python: | $(BIN)/uv
	$(UV) venv --python $(BIN)/python $(PLATFORMS)/portable

# The core's proofs. docs/testing.md says what each of them shows.

DURATION ?= 600
SHARD ?= 0/1
SIMULATOR := cargo test --locked --package stowq-core --test simulation
CARGO_TOOLS := $(CURDIR)/target/cargo-tools

.PHONY: soak replay planted fuzz mutants

soak: has-rust ## Simulate new seeds for DURATION seconds, and print the seed of a failure
	STOWQ_SECONDS=$(DURATION) $(SIMULATOR) soak -- --ignored --nocapture

replay: has-rust ## Print every step of the simulator's seed SEED
	STOWQ_SEED=$(SEED) $(SIMULATOR) -- --nocapture --test-threads 1 promises_hold waiting_reader rare_races counts_survive recovers

planted: has-rust ## Plant bugs in a copy of the core, and see the simulator catch each
	rust/core/tests/planted/run $(ARGS)

# The sanitizer is unstable, and RUSTC_BOOTSTRAP lets a stable compiler use it.
fuzz: $(CARGO_TOOLS)/bin/cargo-fuzz ## Fuzz the four parsers, for DURATION seconds in all
	for target in ledger manifest record section; do \
		RUSTC_BOOTSTRAP=1 $< fuzz run --fuzz-dir rust/fuzz --codegen-units 16 $$target -- \
			-max_total_time=$$(($(DURATION) / 4)) -malloc_limit_mb=32 -timeout=10 $(ARGS) || exit; \
	done

mutants: $(CARGO_TOOLS)/bin/cargo-mutants ## Mutate the journal and the ledger. SHARD=3/20 runs a twentieth
	STOWQ_SEEDS=0..1000 $< mutants --package stowq-core --output target --timeout 120 \
		--file 'rust/core/src/journal/*.rs' --file 'rust/core/src/ledger/*.rs' \
		--shard $(SHARD) --sharding round-robin $(ARGS)

$(CARGO_TOOLS)/bin/%: | has-rust
	cargo install --locked --root $(CARGO_TOOLS) $*
