TORCH_VERSION := 2.11.0
RUFF_VERSION := 0.17.9
MYPY_VERSION := 2.5.0
PYTHON_TOOLS := maturin==1.17.3 numpy pandas pyarrow pytest scipy torch_geometric==2.8.1
# What libtorch_cpu.so links, and the compiler that the kernels are tested with, at the versions that torch pins.
CUDA_RUNTIME := nvidia-cuda-runtime==13.0.96 nvidia-cuda-cupti==13.0.85 nvidia-cuda-nvrtc==13.0.88
# With CUDA=1, bpb-train links libtorch's CUDA backend. It is the default where there is an NVIDIA driver.
CUDA ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),1,0)
# libtorch takes 0.9 GB, or 4.7 GB with CUDA, so every checkout shares one copy.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/bpb
PYTHON ?= python3
TORCH := $(CACHE)/torch-$(TORCH_VERSION)
CPU_TORCH := $(TORCH)-cpu
LINKED_TORCH := $(if $(filter 1,$(CUDA)),$(TORCH),$(CPU_TORCH))
LINTERS := $(CACHE)/ruff-$(RUFF_VERSION)-mypy-$(MYPY_VERSION)
TOOLS := $(CACHE)/python-$(firstword $(shell (echo $(PYTHON_TOOLS); $(PYTHON) -V) | cksum))
PREFIX ?= $(HOME)/.local
BIN := target/release
DEMO := target/demo
DEMO_BIN := target/quick
BUNDLE := target/gpu
INSTALLED := $(CURDIR)/target/installed

.PHONY: build build-stores install libtorch wheel test test-python test-beside-pyg gpu-bundle test-gpu bench-gpu lint demo demo-cluster demo-data

build: libtorch
	cargo build --release --locked

# bpb and bpb-store alone, for hosts that do not train.
build-stores:
	cargo build --release --locked -p bpb-tools -p bpb-engine

install: build
	install -D -t "$(PREFIX)/bin" $(BIN)/bpb $(BIN)/bpb-store $(BIN)/bpb-train

wheel: $(TOOLS)
	rm -rf target/wheels "$(INSTALLED)"
	$(TOOLS)/bin/maturin build --release --interpreter $(PYTHON)
	$(PYTHON) -m pip install -q --no-deps --target "$(INSTALLED)" target/wheels/*.whl

# The last command puts the binaries without overflow checks back in $(BIN).
test: build test-python
	cargo build --release --locked --config .cargo/overflow-checks.toml
	cargo test --release --locked --config .cargo/overflow-checks.toml
	cargo build --release --locked

# Without cached bytecode, each child process would compile torch and PyG again.
test-python: wheel $(TORCH)
	PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(INSTALLED):$(TOOLS):$(TORCH)" $(PYTHON) -m pytest -q

# The same wheel with torch 2.7, and pyg-lib to compare with. It needs micromamba.
test-beside-pyg: wheel
	benches/peers/peer pyg -m pip install -q pandas pytest
	PYTHONPATH="$(INSTALLED)" benches/peers/peer pyg -m pytest -q

# What test-gpu and bench-gpu run, also packed for a machine that has torch and no Rust.
gpu-bundle: wheel
	$(MAKE) build CUDA=1
	rm -rf $(BUNDLE) && mkdir -p $(BUNDLE)/$(BIN)
	install -s -t $(BUNDLE)/$(BIN) $(BIN)/bpb $(BIN)/bpb-store $(BIN)/bpb-train
	for test in dense device pipeline; do \
		install -s "$$(cargo test --release --locked --no-run --test $$test --message-format json \
			| grep -o "[^\"]*/$$test-[0-9a-f]*\"" | tail -1 | tr -d '"')" $(BUNDLE)/$(BIN)/$$test || exit; \
	done
	cp --parents scripts/gpu target/wheels/*.whl $(addprefix client/python/tests/,conftest.py test_device.py) \
		$(addprefix benches/,gpu.py harness.py python_loader.py) \
		$(addprefix benches/peers/,make_graph.py resident_torch.py workload.py) $(BUNDLE)
	tar -I 'xz --x86 --lzma2=preset=1,dict=64MiB' -cf $(BUNDLE).tar.xz -C $(dir $(BUNDLE)) $(notdir $(BUNDLE))

test-gpu bench-gpu: gpu-bundle $(TORCH)
	PYTHONPATH="$(TOOLS):$(TORCH)" $(BUNDLE)/scripts/gpu $(@:-gpu=)

lint: libtorch $(LINTERS)
	cargo fmt --check
	cargo clippy --release --locked --workspace --all-targets -- -D warnings
	$(PYTHON) scripts/check_module_cycles.py
	scripts/check-shared-features
	$(LINTERS)/bin/ruff check
	$(LINTERS)/bin/ruff format --check
	PYTHONPATH=$(LINTERS) $(PYTHON) -m mypy

demo-data: libtorch
	cargo build --profile quick --locked -p bpb-engine -p bpb-tools -p bpb-trainer
	$(DEMO_BIN)/bpb generate $(DEMO)/graph --overwrite

demo: demo-data
	$(DEMO_BIN)/bpb-train $(DEMO)/graph --epochs 5

demo-cluster: demo-data
	BPB_BIN=$(DEMO_BIN) scripts/with-stores $(DEMO)/graph 2 $(DEMO_BIN)/bpb-train --epochs 5

ifdef LIBTORCH
libtorch:
else
# torch-sys decides what to link when it is built, so it is built again if the link changes.
libtorch: $(LINKED_TORCH)
	@[ "$$(readlink .libtorch)" = "$</torch" ] || { cargo clean -q --release -p torch-sys \
		&& cargo clean -q --profile quick -p torch-sys && ln -sfn "$</torch" .libtorch; }
endif

# Installs the packages $(1) beside the target, runs the command $(2) there, and renames the
# directory, so that an interrupted download is never taken for a complete one.
define pip-install
	rm -rf "$@.partial"
	$(PYTHON) -m pip install --no-compile --target "$@.partial" $(1)
	cd "$@.partial" $(if $(2),&& $(2))
	mv "$@.partial" "$@"
endef

$(TORCH):
	$(call pip-install,torch==$(TORCH_VERSION))

# libtorch.so has no torch code: it only loads the CPU and CUDA backends.
$(CPU_TORCH):
	$(call pip-install,--no-deps torch==$(TORCH_VERSION) $(CUDA_RUNTIME),rm torch/lib/*cuda* && ln -sf libtorch_cpu.so torch/lib/libtorch.so)

$(TOOLS):
	$(call pip-install,$(PYTHON_TOOLS))

$(LINTERS):
	$(call pip-install,ruff==$(RUFF_VERSION) mypy==$(MYPY_VERSION))
