PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
PEERS ?= .venv-peers
export RLTOOLS_VENV ?= .venv-rltools
BENCHMARL ?= .venv-benchmarl
BIN := $(VENV)/bin
# Many tests wait for other processes, so three at once keep two cores busy.
ARGS ?= -n 3 --dist worksteal

# The tests start many processes, which would each compile all that they import without a cache.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs stress
.PHONY: bench bench-peers bench-page bench-training bench-commands bench-peak bench-compare bench-teams
.PHONY: peers rltools

demo: $(VENV)/.core
	$(BIN)/canter train ppo CartPole-v1

# With `make -j2 test`, the other checks run beside pytest.
test: lint docs pytest

quick: $(VENV)/.dev
	$(BIN)/pytest $(ARGS) -m "not (processes or ray or llm)" \
		tests/algorithms tests/collectors tests/modules tests/objectives tests/test_formats.py

.PHONY: pytest quick
pytest: $(VENV)/.dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in site/. A broken link or a page that the menu lacks is an error.
docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# The tests with real processes, 20 times in a row. Four at once keep two cores busy.
stress: $(VENV)/.dev
	for round in $$(seq 20); do $(BIN)/pytest -q -n 4 -m processes || exit 1; done

# docs/benchmark-tables.md describes these. `set -f` keeps the shell from expanding a * in ROWS.
DEVICE ?= cpu
BASE ?= main
CHOICE = --device $(DEVICE) --rows $(ROWS) --skip $(SKIP) $(OPTIONS)

bench: $(VENV)/.dev
	set -f; $(BIN)/pytest -c benchmarks/pytest.ini benchmarks $(CHOICE)

bench-peers: peers rltools
	set -f; $(PEERS)/bin/python benchmarks/peers.py $(CHOICE)

bench-page: $(VENV)/.dev
	$(BIN)/python benchmarks/page.py

# Whole training, or the workloads whose names hold ROW, and then the page.
bench-training: ROWS = 'training/*$(ROW)*'
bench-training: bench-peers
	$(PEERS)/bin/python benchmarks/page.py

bench-commands: peers
	$(PEERS)/bin/python benchmarks/command.py $(OPTIONS)

bench-peak: $(VENV)/.dev
	$(BIN)/python benchmarks/peak.py $(OPTIONS)

bench-compare: $(VENV)/.dev
	set -f; $(BIN)/python benchmarks/compare.py '$(BASE)' --out benchmarks/report.md $(CHOICE)

bench-teams: $(BENCHMARL)/.ready $(VENV)/.dev
	$(BENCHMARL)/bin/python benchmarks/teams.py $(OPTIONS)
	$(BIN)/python benchmarks/learning.py --page

peers: $(PEERS)/.ready

# The libraries that benchmarks/ measures beside canter. TorchRL's extension needs this torch.
$(PEERS)/.ready: pyproject.toml benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet torch==2.14.1 -r benchmarks/peers.txt \
		-e ".[atari,dm-control,envpool,minari,mujoco,pettingzoo,pixels,zstd]"
	touch $@

rltools: $(RLTOOLS_VENV)/.ready

# RLtools brings its own MKL, which must not meet torch's. It builds itself with g++ at first use.
$(RLTOOLS_VENV)/.ready:
	$(PYTHON) -m venv $(RLTOOLS_VENV)
	$(RLTOOLS_VENV)/bin/pip install --quiet "rltools[mkl]==2.2.1" gymnasium
	touch $@

# BenchMARL needs an older TorchRL, and a torchvision that fits its torch.
$(BENCHMARL)/.ready:
	$(PYTHON) -m venv $(BENCHMARL)
	$(BENCHMARL)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 benchmarl==1.5.2 vmas mpe2
	touch $@

$(VENV)/.torch-$(TORCH):
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.torch-*
	touch $@

$(VENV)/.core: pyproject.toml $(VENV)/.torch-$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) -e .
	touch $@

# uv is several times as fast as pip, but ignores pip's settings. So pip chooses the build of torch,
# and takes over if uv fails. The last line adds dm-control on Python 3.13: see pyproject.toml.
DEV = --quiet torch==$(TORCH) -e ".[dev]"
$(VENV)/.dev: pyproject.toml $(VENV)/.torch-$(TORCH)
	$(BIN)/pip install --quiet --no-compile --no-deps torch==$(TORCH) uv
	$(BIN)/uv pip install --python $(BIN)/python $(DEV) || $(BIN)/pip install $(DEV)
	$(BIN)/pip install --quiet --no-deps dm-control
	touch $@
