# Each target sets up its environment first. Choose another torch with, for example, `make test TORCH=torch==2.14.1`.
PYTHON ?= python3
TORCH ?= torch==2.13.0
CUDA_TORCH ?= torch==2.14.1
BIN = .venv/bin
STANDIN = tests/cuda/standin
PARALLEL = --numprocesses 2 --dist loadfile
# The tests start many processes, and each would compile fpipe anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-cuda gpu-check bench bench-standin

demo: .venv/.examples
	$(BIN)/torchrun --standalone --nproc-per-node 2 examples/train_gpt.py

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(PARALLEL)

test-quick: .venv/.dev
	$(BIN)/pytest $(PARALLEL) -m 'not multiprocess and not slow'

test-cuda: .venv-cuda/libcuda.so.1
	$(STANDIN)/run pytest tests/cuda

gpu-check: .venv-cuda/.installed
	.venv-cuda/bin/python examples/benchmarks/gpu_check.py

bench: .venv/.bench
	$(BIN)/python examples/benchmarks/suite.py

bench-standin: .venv-cuda/libcuda.so.1
	STANDIN_DRY=1 $(STANDIN)/run python examples/benchmarks/standin_gpus.py

.venv/.%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[$*]'
	touch $@

.venv-cuda/.installed: pyproject.toml
	test -d .venv-cuda || $(PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet '$(CUDA_TORCH)' --editable '.[examples,test,transformers]'
	touch $@

# The headers of CUDA and NCCL come with torch's CUDA build.
.venv-cuda/libcuda.so.1: .venv-cuda/.installed $(wildcard $(STANDIN)/*.cpp $(STANDIN)/*.h)
	command -v g++ > /dev/null || (apt-get update && apt-get install --yes g++)
	packages=$$(echo .venv-cuda/lib/python*/site-packages) && \
	g++ -std=c++17 -O1 -shared -fPIC -pthread -Wl,-soname,libcuda.so.1 -o $@ $(STANDIN)/*.cpp \
		-I$$packages/nvidia/cu13/include -I$$packages/nvidia/nccl/include -I$$packages/triton/backends/nvidia/include
