PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin
ARGS ?= -n 2 --dist worksteal

.PHONY: demo test lint stress peers

demo: $(VENV)/.core
	$(BIN)/canter train ppo CartPole-v1

# The tests start many processes, which would each compile the source where Python keeps no cache.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests with real processes, 20 times in a row. Four at once keep two cores busy.
stress: $(VENV)/.dev
	for round in $$(seq 20); do $(BIN)/pytest -q -n 4 -m processes || exit 1; done

# The libraries that benchmarks/ measures beside canter. TorchRL's extension needs this torch.
peers:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet torch==2.14.1 -r benchmarks/peers.txt -e ".[minari,mujoco,pixels,zstd]"

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 -e .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/pip install --quiet torch==2.13.0 -e ".[dev]"
	touch $@
