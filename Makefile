PYTHON ?= python3
# Large environments live outside the checkout, so that every checkout reuses them.
TORCHPORT_ENVS ?= $(HOME)/.cache/torchport
export TORCHPORT_ENVS

BIN := .venv/bin
XLA := $(TORCHPORT_ENVS)/xla
MINIO := $(TORCHPORT_ENVS)/minio

.PHONY: install demo test test-slow test-xla test-gpu test-oldest test-newest test-install check format tf-envs fixtures bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test,check]'
	$(BIN)/python -m compileall -q torchport compat
	touch $@

demo: install
	$(BIN)/torchport demo

# The tests of buckets start this S3 server themselves, and skip without it.
$(MINIO)/bin/minio:
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(MINIO) --override-channels \
			--channel conda-forge minio-server; \
	fi

test: install $(MINIO)/bin/minio
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not xla and not slow'

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'slow and not xla'

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Without the TPU variables, torch-xla asks a metadata server what TPU this machine has.
test-xla: export TPU_SKIP_MDS_QUERY := 1
test-xla: export TPU_ACCELERATOR_TYPE := v4-8
test-xla: export PJRT_DEVICE := CPU
test-xla:
	tools/environment.sh xla
	PYTHONPATH=$(CURDIR):$(CURDIR)/compat $(XLA)/bin/python -m pytest -m xla

test-gpu: install
	$(BIN)/pytest -m gpu
	$(BIN)/python tools/bench/bench_training.py gpu

test-oldest test-newest: test-%: $(MINIO)/bin/minio
	tools/environment.sh $*
	PYTHONPATH=$(CURDIR):$(CURDIR)/compat $(TORCHPORT_ENVS)/$*/bin/python -m pytest \
		--numprocesses 2 --dist worksteal -m 'not xla'

test-install: install
	PYTHON=$(PYTHON) tools/test_install.sh

tf-envs:
	tools/environment.sh tf1
	tools/environment.sh tf2

# Recorders named *_tf2.py run on current TensorFlow, *_sparseml.py on SparseML's PyTorch side, and
# the others on TensorFlow 1.15. Modules named _* are parts.
fixtures: tf-envs
	tools/environment.sh sparseml
	set -e; for script in tools/record/[a-z]*.py; do \
		case $$script in *_tf2.py) env=tf2;; *_sparseml.py) env=sparseml;; *) env=tf1;; esac; \
		$(TORCHPORT_ENVS)/$$env/bin/python $$script; \
	done

bench: install tf-envs
	$(BIN)/python -m compileall -q torchport compat
	set -e; for script in tools/bench/bench_*.py; do $(BIN)/python $$script; done
