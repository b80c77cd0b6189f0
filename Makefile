PYTHON ?= python3
PROMPT ?= A baker has 12 trays with 8 rolls on each, and sells 57 rolls. How many rolls are left? Work it out step by step.
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# Many processes import the same modules, so bytecode is kept even where the environment says otherwise.
# A test's threads sleep while they wait: spinning, they would take the core of the other worker.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: run test test-slow gpu sanitize lm-eval clients wheels installs lint programs

run: export FOREDRAFT_PROMPT := $(value PROMPT)
run: .venv/product.stamp
	@printf '> %s\n' "$$FOREDRAFT_PROMPT"
	@$(BIN)/foredraft generate -- "$$FOREDRAFT_PROMPT"

# The quick tier: every subsystem, on tiny models. TESTS takes pytest's arguments, such as --thorough.
test: .venv/product.stamp .venv/tools.stamp
	$(PYTEST) -m "not slow" $(TESTS)

# The rest: real models, Triton, Arm, Ray, the browser, and the long cases.
test-slow: .venv/product.stamp .venv/tools.stamp programs
	$(PYTEST) -m slow $(TESTS)

# The GPU's tests and its benchmark. BENCH takes the flags of benchmarks/gpu.py.
gpu: .venv/product.stamp .venv/tools.stamp
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU; install its CUDA build in .venv")'
	$(BIN)/pytest --thorough tests/gpu tests/ops tests/models/test_fp8.py
	$(BIN)/python -m benchmarks.gpu $(BENCH)

# The op tests under AddressSanitizer and UBSan.
sanitize: .venv/product.stamp .venv/tools.stamp
	tools/sanitize $(TESTS)

# lm-eval against the server, with and without a drafter.
lm-eval: .venv/product.stamp
	tools/lm_eval/run

# The SDKs, the agent frameworks and Codex CLI against the server. CLIENTS takes --model, --url, --only and serve's flags.
clients: .venv/product.stamp
	tools/clients/run $(CLIENTS)

# Wheels that install with no compiler, in dist/. It needs micromamba.
PYTHONS ?= python3.11 python3.12
wheels:
	tools/wheels dist $(PYTHONS)

# Each way to install, in a new environment. CASES names some of them.
installs:
	tools/installs $(CASES)

lint: .venv/product.stamp .venv/tools.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For the tests of the page and of the Arm kernels. Only root can have them installed; anyone else is told by those tests.
programs:
	@[ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null || exit 0; \
	[ -n "$$CHROMIUM" ] || command -v chromium >/dev/null || command -v chromium-browser >/dev/null || missing=chromium; \
	[ "$$(uname -m)" != x86_64 ] || { command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64; } >/dev/null || \
		missing="$$missing g++-aarch64-linux-gnu qemu-user"; \
	[ -z "$$missing" ] || { apt-get update -qq && apt-get install -y -qq --no-install-recommends $$missing; }

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/build.stamp: constraints.txt | $(BIN)/pip
	$(INSTALL) scikit-build-core nanobind ninja cmake
	touch $@

# An editable install: changes to Python take effect at once, and changes to C++ at the next make.
.venv/product.stamp: .venv/build.stamp pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/isa/*)
	FOREDRAFT_REQUIRE_KERNELS=1 PATH="$(CURDIR)/$(BIN):$$PATH" $(INSTALL) --no-build-isolation --editable .
	touch $@

# The second line has the tests' references for drafters, adapters and quantised checkpoints. Their pins would replace
# ours, and the parts that the tests use need none.
.venv/tools.stamp: constraints.txt | .venv/product.stamp
	$(INSTALL) pytest pytest-xdist hypothesis ruff mypy types-psutil import-linter scipy loguru openai anthropic ollama sentencepiece schemathesis playwright matplotlib triton 'ray[serve]'
	$(INSTALL) --no-deps dflash speculators peft accelerate compressed-tensors
	touch $@
