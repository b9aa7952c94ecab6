PYTHON ?= python3

.PHONY: demo test clean

demo: .venv-demo/installed
	.venv-demo/bin/tensorkiln demo

test: .venv-test/installed
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

clean:
	rm -rf .venv-demo .venv-test build dist

.venv-demo/installed: PACKAGE = .
.venv-test/installed: PACKAGE = .[test]
.venv-demo/installed .venv-test/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '$(PACKAGE)'
	touch $@
