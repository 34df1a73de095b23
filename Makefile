PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest

.PHONY: demo test test-wheel test-git test-clients test-gpu test-zoo test-lowest

demo: .venv/installed
	$(BIN)/haltwise demo

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test-wheel test-git: test-%:
	PYTHON=$(PYTHON) tools/check_package.sh $*

# Other libraries' rerank clients, in an environment of their own.
test-clients: .venv/installed .venv-clients/installed
	.venv-clients/bin/python tools/check_clients.py $(BIN)/python

# Needs a GPU, and downloads nothing. It uses the Python at hand, since that one's torch is built for the GPU.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "Expected a GPU, but this torch sees none."'
	$(PYTHON) -m pytest tests/test_gpu.py; tested=$$?; $(PYTHON) benchmarks/gpu.py && exit $$tested

# torchvision needs a newer torch than the pinned one, so the model zoos get an environment of their own.
test-zoo: .venv-zoo/installed
	.venv-zoo/bin/pytest

# The oldest version of each dependency that pyproject.toml allows.
test-lowest: $(LOWEST)/installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-clients/installed:
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet cohere huggingface_hub langchain-cohere litellm \
		$(patsubst %,llama-index-postprocessor-%-rerank,cohere jinaai tei)
	touch $@

.venv-zoo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-zoo
	.venv-zoo/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 timm --editable '.[dev]'
	touch $@

# Every "name>=version" becomes name==version, so bounds that contradict each other fail the installation.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	grep -oE '"[a-z][^">]*>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable '.[dev]'
	touch $@
