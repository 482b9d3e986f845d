PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test setup

demo: .venv/demo.done
	$(BIN)/tdt-deploy demo

test: setup
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

setup: .venv/setup.done

.venv/demo.done: EXTRAS := openvino
.venv/setup.done: EXTRAS := dev,openvino,rtx,fused,cameras,video

.venv/%.done: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install $(PIP_FLAGS) -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@ .venv/demo.done
