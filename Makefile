# Every target but gpu-check sets up its own environment, which runs on the CPU.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
H100_VENV ?= .venv-h100
TPU_VENV ?= .venv-tpu
ONNX_VENV ?= .venv-onnx
TORCHAX_VENV ?= .venv-torchax
DOCS_VENV ?= .venv-docs
WHEEL_TOOLS := $(abspath .venv-wheel)

# Installs skip compiling to bytecode, so the first import has to keep its own. Otherwise every
# process that a test starts would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

SOURCES := pyproject.toml $(shell find xla_ffi -type f)
RUN := PATH="$(abspath $(VENV))/bin:$$PATH"
PYTEST := python -m pytest -q -rsfE
# `make test QUICK=` runs the programs as XLA optimises them for users.
QUICK ?= --unoptimised
# These import the installed package, not the checkout's, and do without the default suite's set-up.
COMPILE_TESTS := -P -m pytest -q -n auto --dist worksteal -o pythonpath= --import-mode=append \
	--confcutdir=tests/compile
# Without these, libtpu asks a cloud's metadata server what it runs on, and lets one process load it.
NO_TPU := JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 TPU_WORKER_HOSTNAMES=localhost \
	TPU_ACCELERATOR_TYPE=v5litepod-4 ALLOW_MULTIPLE_LIBTPU_LOAD=1
SANITIZED := JAX_DCN_TEST_SANITIZE=address,undefined ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)"
THREAD_SANITIZED := JAX_DCN_TEST_SANITIZE=thread \
	TSAN_OPTIONS="halt_on_error=1 report_mutex_bugs=0 detect_deadlocks=0 \
	suppressions=$(abspath tests/thread_suppressions.txt)" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libtsan.so)"
# The first variable sets the size of XLA's thread pool.
ON_16_THREADS := PJRT_NPROC=16 $(PYTEST) -n auto --dist worksteal $(QUICK) --implementations=ffi \
	--divide-small-calls -m "numerical and not (large or thorough)"
# A variable, because `call` would split the extras at their comma.
TORCHAX_PACKAGES := --editable ".[examples,torchax]" transformers pytest tabulate
# The docs extra alone: the site reads the package's source, and so needs neither it nor JAX.
DOCS_PACKAGES = $(shell $(PYTHON) -c "import shlex, tomllib; \
	print(shlex.join(tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['docs']))")

# $(call install,environment,requirements)
define install
	$(PYTHON) -m venv $(1)
	$(1)/bin/python -m pip install --quiet --upgrade pip
	$(1)/bin/python -m pip install --quiet --no-compile -Ccmake.define.JAX_DCN_CUDA=OFF $(2)
	touch $(1)/installed
endef

.PHONY: demo match test test-slow test-thorough test-examples test-large test-sanitize test-toolchain \
	test-optimised test-threads test-release wheel docs \
	test-compile test-compile-h100 test-compile-tpu test-onnx test-torchax lint bench bench-torchax \
	tpu-counts gpu-check

demo: $(VENV)/installed
	$(RUN) python -m flax_examples.stereo

# The benchmarks' environment has torch, which reads the authors' checkpoints.
match: $(BENCH_VENV)/installed
	$(BENCH_VENV)/bin/python -m flax_examples.match $(ARGS)

test: $(VENV)/installed
	$(RUN) $(PYTEST) -n auto --dist worksteal $(QUICK) $(ARGS)

# A share of the numerical tests, compiled as XLA compiles them for users.
test-optimised: $(VENV)/installed
	$(RUN) $(PYTEST) -n auto --dist worksteal --implementations=jnp,ffi \
		$(patsubst %,tests/backends/test_%.py,family hard_inputs roi_align splat)

test-slow: $(VENV)/installed
	$(RUN) $(PYTEST) -n auto --dist worksteal -m slow $(QUICK)

test-thorough: $(VENV)/installed
	$(RUN) $(PYTEST) -n auto --dist worksteal -m "thorough and not slow" $(QUICK)

test-examples: $(VENV)/installed
	$(RUN) $(PYTEST) -m examples

test-large: $(VENV)/installed
	$(RUN) $(PYTEST) -m large

test-sanitize: $(VENV)/installed
	$(RUN) $(SANITIZED) $(PYTEST) -n auto --dist worksteal --implementations=ffi,cuda_host $(QUICK) \
		--divide-small-calls -m "(numerical and not (large or thorough)) or sanitize"

# A pyramid's second derivatives run on jnp. ThreadSanitizer takes the copies in XLA's generated code
# for races, and no suppression can name that code.
test-threads: $(VENV)/installed
	$(RUN) $(ON_16_THREADS)
	$(RUN) $(THREAD_SANITIZED) $(ON_16_THREADS) -k "not (second_derivatives and pyramid)"

test-toolchain: $(VENV)/installed
	$(RUN) $(PYTEST) -n auto --dist loadfile -m toolchain

test-release: test-thorough test-sanitize test-threads test-toolchain test-torchax

test-compile: test-compile-h100 test-compile-tpu

test-compile-h100: $(H100_VENV)/installed
	JAX_PLATFORMS=cpu $(H100_VENV)/bin/python $(COMPILE_TESTS) tests/compile/test_h100.py $(ARGS)

test-compile-tpu: $(TPU_VENV)/installed
	$(NO_TPU) $(TPU_VENV)/bin/python $(COMPILE_TESTS) tests/compile/test_tpu.py $(ARGS)

test-onnx: $(ONNX_VENV)/installed
	$(ONNX_VENV)/bin/$(PYTEST) -n auto --confcutdir=tests/onnx tests/onnx

test-torchax: $(TORCHAX_VENV)/installed
	$(TORCHAX_VENV)/bin/$(PYTEST) --confcutdir=tests/torchax tests/torchax

lint: $(VENV)/installed
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

docs: $(DOCS_VENV)/installed
	$(DOCS_VENV)/bin/python -m mkdocs build

# The variable makes PyTorch ask for huge pages, as our kernels do.
bench: $(BENCH_VENV)/installed
	THP_MEM_ALLOC_ENABLE=1 $(BENCH_VENV)/bin/python -m benchmarks.cpu $(ARGS)

bench-torchax: $(TORCHAX_VENV)/installed
	$(TORCHAX_VENV)/bin/python -m benchmarks.torchax

tpu-counts: $(TPU_VENV)/installed
	$(NO_TPU) $(TPU_VENV)/bin/python -m tests.compile.print_tpu_counts $(ARGS)

# Links against glibc 2.17 and a static C++ library, whatever this machine has. Every driver of CUDA
# 12 or 13 loads what nvcc 12 builds, and 12.9 is the last of those. The tools bring a Python of their
# own, so the user's is looked up before they come onto PATH.
wheel: $(WHEEL_TOOLS)/installed
	rm -rf dist build/wheel
	micromamba run -p $(WHEEL_TOOLS) sh -c 'CUDACXX=$(WHEEL_TOOLS)/bin/nvcc \
		LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL" \
		"$(shell $(PYTHON) -c 'import sys; print(sys.executable)')" -m pip wheel --no-deps --wheel-dir build/wheel \
		-Ccmake.define.JAX_DCN_CPU=ON -Ccmake.define.JAX_DCN_CUDA=ON .'
	micromamba run -p $(WHEEL_TOOLS) auditwheel repair --wheel-dir dist build/wheel/*.whl

$(WHEEL_TOOLS)/installed:
	micromamba create --quiet --yes -p $(WHEEL_TOOLS) -c conda-forge auditwheel patchelf \
		gxx_linux-64=12 sysroot_linux-64=2.17 cuda-nvcc=12.9
	touch $@

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(STAGES)

$(VENV)/installed: $(SOURCES)
	$(call install,$(VENV),--editable ".[dev]")

$(BENCH_VENV)/installed: $(SOURCES) benchmarks/requirements.txt
	$(call install,$(BENCH_VENV),--editable ".[examples]" --requirement benchmarks/requirements.txt)

# The two commands of a GPU user, but for one architecture, and with a JAX that the flax extra takes.
# An nvcc that fails hides any toolkit's.
$(H100_VENV)/installed: $(SOURCES) $(shell find jax_dcn -name '*.py')
	$(PYTHON) -m venv $(H100_VENV)
	$(H100_VENV)/bin/python -m pip install --quiet --no-compile --upgrade pip "jax[cuda13]!=0.12.2" pytest pytest-xdist
	ln -sf /bin/false $(H100_VENV)/bin/nvcc
	PATH="$(abspath $(H100_VENV))/bin:$$PATH" CUDAARCHS=90-real python -m pip install --quiet --no-compile ".[examples]"
	touch $@

$(TPU_VENV)/installed: pyproject.toml $(shell find jax_dcn -name '*.py')
	$(call install,$(TPU_VENV),-Cwheel.cmake=false ".[examples]" "jax[tpu]>=0.10.2" pytest pytest-xdist)

# jax2onnx pins an old Orbax.
$(ONNX_VENV)/installed: pyproject.toml
	$(call install,$(ONNX_VENV),-Cwheel.cmake=false ".[onnx]" pytest pytest-xdist)

$(TORCHAX_VENV)/installed: $(SOURCES)
	$(call install,$(TORCHAX_VENV),$(TORCHAX_PACKAGES))

$(DOCS_VENV)/installed: pyproject.toml
	$(call install,$(DOCS_VENV),$(DOCS_PACKAGES))
