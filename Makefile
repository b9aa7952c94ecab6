PYTHON ?= python3

.PHONY: demo test gpu clean

demo: .venv-demo/installed
	.venv-demo/bin/tensorkiln demo

test: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(TESTS)

gpu:
	@nvidia-smi --list-gpus || { echo "error: make gpu needs an NVIDIA GPU and its driver" >&2; exit 1; }
	$(MAKE) .venv-gpu/installed
	@# The tests would skip a device that cannot be used, or take the stand-in. This fails instead.
	.venv-gpu/bin/tensorkiln demo --target cuda
	.venv-gpu/bin/python -m pytest -m gpu
	.venv-gpu/bin/python benchmarks/gpu.py

clean:
	rm -rf .venv-demo .venv-test .venv-gpu build dist

.venv-demo/installed: PACKAGE = .
.venv-test/installed: PACKAGE = .[test]
.venv-gpu/installed: PACKAGE = .[test,cuda,cuda-test,opencl,torch]
.venv-gpu/installed: PEERS = transformers
.venv-demo/installed .venv-test/installed .venv-gpu/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '$(PACKAGE)' $(PEERS)
	touch $@
