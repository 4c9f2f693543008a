# Everything is installed into .venv. `make PYTHON=/path/to/python ...` picks the Python that it is made from.
PYTHON ?= python3
# Installed only if there is no torch yet.
TORCH ?= torch==2.13.0

VENV := .venv
BIN := $(VENV)/bin
HAS_TORCH := import importlib.util, sys; sys.exit(importlib.util.find_spec("torch") is None)
TORCH_FOLDER := import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])
SITE_FOLDER := import sysconfig; print(sysconfig.get_path("purelib"))
# surestep leaves models unchanged on the first kind of stack, and rewrites them on the second.
PLAIN_STACK_TESTS := test-diffusers-0.24 test-diffusers-0.30
FAST_STACK_TESTS := $(addprefix test-diffusers-0.,36 37 38 39 40 41 42 43)
PARITY_TESTS := tests/models/test_releases.py tests/compat/test_scripts.py \
	tests/blocks/test_models.py::test_model_matches_its_twin_at_any_size \
	tests/models/test_registry.py::test_the_lora_scale_is_followed_by_one_graph \
	tests/models/test_registry.py::test_the_step_cache_serves_the_steps_between_full_ones \
	$(addprefix tests/models/test_,flux2.py qwen_image.py z_image.py) -k "not our_kernels"

.PHONY: demo test test-large test-sanitizer test-old-stacks $(PLAIN_STACK_TESTS) $(FAST_STACK_TESTS)
.PHONY: test-architectures test-quantizers test-image test-page test-soak test-ray lint

demo: $(VENV)/.installed
	$(BIN)/surestep generate

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-large: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m large

# Without PyTorch's caching allocator, so that each tensor has bounds of its own.
test-sanitizer: $(VENV)/.installed-dev
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
		--kernel-name 'regex=^[a-z_]+_kernel$$' \
		$(BIN)/python -m pytest -m 'gpu and not large' tests/kernels

# Compiles the kernels for six generations of GPUs, which takes minutes and needs none of them.
test-architectures: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --quiet --numprocesses 2 tests/kernels/check_architectures.py

test-old-stacks: $(PLAIN_STACK_TESTS) test-diffusers-0.36

$(PLAIN_STACK_TESTS): TESTS = tests/compat
$(FAST_STACK_TESTS): TESTS = $(PARITY_TESTS)
# Not in .venv, since diffusers imports torchao wherever it finds it, which is slow.
test-quantizers: TESTS = tests/runtime/test_prequantized.py tests/streaming/test_other_models.py \
	-k "gguf or bitsandbytes or torchao"

# Each stack lies in a folder that comes first on the path. The installed plugins may need what it hides.
$(PLAIN_STACK_TESTS) $(FAST_STACK_TESTS) test-quantizers: test-%: $(VENV)/stacks/%
	PYTHONPATH=$< PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest --quiet --disable-warnings $(TESTS)

$(VENV)/stacks/%: tests/compat/stacks/%.txt $(wildcard tests/compat/stacks/*.txt) $(VENV)/.installed-dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $@ --requirement $<

# Needs Chromium. The screenshots go to build/screenshots.
test-page: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet playwright
	$(BIN)/python -m pytest tests/server/check_page.py

test-soak: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --capture no tests/server/check_soak.py

# With byte code, since Ray times out at its start without it.
$(VENV)/ray: pyproject.toml | $(VENV)/.installed-dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --compile --target $@ 'ray[serve]>=2.61'

test-ray: $(VENV)/.installed-dev $(VENV)/ray
	PYTHONPATH=$(abspath $(VENV)/ray) OMP_NUM_THREADS=1 .ci/isolated $(BIN)/python -m pytest tests/server/check_ray.py

test-image:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' .ci/image

lint: $(VENV)/.installed-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/hadolint Dockerfile

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A path file lends .venv the torch of $(PYTHON). --system-site-packages would miss one in an active venv.
$(VENV)/.has-torch: | $(BIN)/python
	@if $(BIN)/python -c '$(HAS_TORCH)'; then \
		echo "Keeping the torch in $(VENV)"; \
	elif $(PYTHON) -c '$(HAS_TORCH)'; then \
		echo "Keeping the torch of $(PYTHON)"; \
		$(PYTHON) -c '$(TORCH_FOLDER)' > "$$($(BIN)/python -c '$(SITE_FOLDER)')/installed-torch.pth"; \
	else \
		$(BIN)/python -m pip install '$(TORCH)'; \
	fi
	@touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.has-torch
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml compat/pyproject.toml $(VENV)/.has-torch
	$(BIN)/python -m pip install --editable '.[dev]' --editable compat
	@touch $@ $(VENV)/.installed
