# Flags for `regatta up` or pytest go in ARGS: make run ARGS="--port 8100"
BIN := .venv/bin
# This is looked up before .venv is put on the PATH.
GPU_PYTHON ?= $(shell PATH="$(CALLERS_PATH)" command -v python3)
CALLERS_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin

.PHONY: run demo demo-tools demo-trl demo-replay test test-compose test-slurm test-kubernetes compile-gpu test-gpu bench-gpu chaos bench docs lint lock environment redis helm trl kernels

# exec leaves no shell between make and the supervisor, so a SIGTERM that make passes on reaches it.
run: environment $(if $(REGATTA_REDIS_URL)$(findstring --redis-url,$(ARGS)),,redis)
	@exec $(BIN)/regatta up $(ARGS)

demo: environment redis
	@exec $(BIN)/python -m examples.grpo.train $(ARGS)

demo-tools: environment redis
	@exec $(BIN)/python -m examples.tool_use.train $(ARGS)

# See docs/how-to/stock-trainers.md.
demo-trl: environment redis trl
	@exec $(BIN)/python -m examples.trl_async --python .tools/trl/bin/python $(ARGS)

demo-replay: environment redis trl
	@exec $(BIN)/python -m examples.routing_replay --python .tools/trl/bin/python $(ARGS)

# Many tests wait for a lease or a timer, so it takes three processes to keep two cores busy.
# NumPy's threads would spin on those cores, in every process that imports it.
test: environment redis kernels
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

# 200 random faults, then a check of all that happened. CI runs one of each kind.
chaos: environment redis kernels trl
	$(BIN)/python -m tests.chaos $(ARGS)

# See docs/reference/performance.md.
bench: environment redis
	$(BIN)/python -m benchmarks $(ARGS)

# Builds the images and drives compose.yaml. It takes minutes, so CI leaves it out.
test-compose: environment
	$(BIN)/pytest --exitfirst tests/compose/scenario.py $(ARGS)

# These two run deploy/ on clusters of their own. They need root, and docs/contributing.md lists their programs.
test-slurm: environment redis kernels
	$(BIN)/pytest tests/deploy/slurm_scenario.py $(ARGS)

test-kubernetes: environment helm
	$(BIN)/pytest --exitfirst tests/deploy/kubernetes_scenario.py $(ARGS)

# Builds every kernel of seven real models for three kinds of GPU. It needs no GPU.
compile-gpu: environment
	$(BIN)/python -m tests.gpu.compile $(ARGS)

# These two install nothing, because .venv has Paddle's CPU build. docs/how-to/gpu.md says what GPU_PYTHON needs.
test-gpu:
	$(GPU_PYTHON) -m pytest --noconftest -p no:cacheprovider tests/gpu/on_device.py $(ARGS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu --again . $(ARGS)

# Builds the manual into build/site. A broken link or anchor fails the build.
docs: environment
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Keeps the pins that still fit pyproject.toml. ARGS=--upgrade moves them all.
lock:
	@command -v uv >/dev/null || { echo "make lock needs uv: pip install uv" >&2; exit 1; }
	uv pip compile pyproject.toml --extra all --extra triton --group dev --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.txt $(ARGS)
	uv pip compile pyproject.toml --group trl --universal --python-version 3.11 --quiet \
		--no-annotate --custom-compile-command "make lock" --output-file examples/trl_async/requirements.txt $(ARGS)

environment:
	@scripts/setup-venv

redis:
	@scripts/setup-redis

helm:
	@scripts/setup-helm

trl: environment
	@scripts/setup-trl $(BIN)/python

# The first compilation takes a minute, which would use up the time that a test allows a worker for its start.
kernels: environment
	@$(BIN)/python -c "from workers.backends.cpu.program import compiled; compiled()"
