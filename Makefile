# make run    compile and run the polynomial fit on the best device
# make build  leave sateen and sateen-opt in target/release
# make test   run every check
#
# Each installs what it lacks, and says so: MLIR 22 through apt-get, and the tools of the tests in .tools.

.PHONY: run build test lint rust-tests curl
.NOTPARALLEL:

SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
VENV := .tools/venv
HIP_PATH ?= $(CURDIR)/.tools/hip

# Found once, when a recipe first needs it.
LLVM = $(eval LLVM := $(shell scripts/find-mlir.sh))$(or $(LLVM),$(error MLIR 22 is missing))
CARGO = MLIR_SYS_220_PREFIX=$(LLVM) TABLEGEN_220_PREFIX=$(LLVM) LLVM_SYS_221_PREFIX=$(LLVM) \
	LIBCLANG_PATH=$(LLVM)/lib cargo

# With --workspace every command unifies the same features, so MLIR's bindings are built once for each profile.
run:
	$(CARGO) build --locked --release --workspace --example polyfit
	$(or $(CARGO_TARGET_DIR),target)/release/examples/polyfit

build:
	$(CARGO) build --locked --release --workspace --bins

test: lint rust-tests

lint: $(VENV)/installed $(HIP_PATH)/include/hip/hip_runtime_api.h
	cargo fmt --all --check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	HIP_PATH=$(HIP_PATH) $(CARGO) clippy --locked -p sateen-runtime --features hip-sys -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --locked --workspace --no-deps

# The test of the embed example fetches its model with curl.
curl:
	@command -v curl >/dev/null || { echo "Installing curl with apt-get"; \
		$(SUDO) apt-get update -qq; $(SUDO) apt-get install -qq -y --no-install-recommends curl ca-certificates; }

rust-tests: $(VENV)/installed curl
ifeq ($(shell command -v cargo-nextest),)
	$(CARGO) test --locked --workspace --no-fail-fast
else
	$(CARGO) nextest run --locked --workspace --no-fail-fast
	$(CARGO) test --locked --workspace --doc
endif

$(VENV)/installed: scripts/requirements.txt
	@echo "Installing the Python packages of scripts/requirements.txt in $(VENV)"
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	touch $@

$(CURDIR)/.tools/hip/include/hip/hip_runtime_api.h:
	@echo "Unpacking the HIP headers of Debian's libamdhip64-dev in .tools/hip (or set HIP_PATH to a ROCm installation)"
	mkdir -p .tools/hip
	cd .tools/hip && { apt-get download -qq libamdhip64-dev || { apt-get update -qq; apt-get download -qq libamdhip64-dev; }; }
	cd .tools/hip && dpkg-deb --extract libamdhip64-dev_*.deb . && ln -sfn usr/include include && rm libamdhip64-dev_*.deb
