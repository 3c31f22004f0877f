# Each target sets up what it needs in .venv. Without make, run `python tasks.py TARGET`.
PYTHON ?= python3
TASKS := demo lint test test-full test-platforms

.PHONY: $(TASKS)
$(TASKS):
	@$(PYTHON) tasks.py $@
