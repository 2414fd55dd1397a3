PYTHON ?= python3
BIN := .venv/bin
PARTS := app anchoring audit gateway policies producers schemas sinks spool streams
# What `setup` installs. The demo asks for less, so that it starts sooner.
NEEDS ?= --all-extras --group dev

# Python caches bytecode as it goes. Where that is turned off, every command would compile anew.
COMPILE := $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)

.PHONY: setup demo test test-peers lint bench pins

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

# The editable install is a tree of links, so it is made again when a file is added or removed.
setup: $(BIN)/uv
	@state=$$({ echo '$(NEEDS)'; cat pyproject.toml constraints.txt; \
	  find $(PARTS) -type f ! -name '*.pyc' | sort; } | cksum); \
	if [ "$$state" != "$$(cat .venv/installed 2>/dev/null)" ] || [ ! -d build ]; then \
	  echo "Installing into .venv"; \
	  $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
	    --requirement pyproject.toml $(NEEDS) --editable . --reinstall-package execproof $(COMPILE) \
	    --config-settings-package execproof:editable_mode=strict && \
	  $(BIN)/python -m compileall -q build/__editable__* && echo "$$state" > .venv/installed; \
	fi

demo:
	@$(MAKE) --no-print-directory setup NEEDS='--extra server'
	@$(BIN)/execproof demo

test: setup
	$(BIN)/pytest -m 'not peers' --numprocesses 2 --dist loadfile

test-peers: setup
	$(BIN)/pytest -m peers

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The peers hold some libraries back, so they get an environment of their own.
bench: $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/bench
	$(BIN)/uv pip install --quiet --python .venv/bench --compile-bytecode --reinstall-package execproof \
	  --requirement pyproject.toml --all-extras --group dev --group bench .
	.venv/bench/bin/python benchmarks/run.py $(ONLY)

pins: $(BIN)/uv
	echo uv | $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
	  --all-extras --group dev pyproject.toml - --output-file constraints.txt
