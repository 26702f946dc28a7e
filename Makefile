# The everyday commands. CMake does the building, and tools/setup.sh installs what is missing.
#
#   make            build/gloam, with CUDA if nvcc is on the PATH (CUDA=OFF leaves it out)
#   make mpi        build/gloam-mpi, for several machines or GPUs
#   make demo       the built-in toy model answers a prompt
#   make test       every test; `make sanitize` runs them under ASan and UBSan
#                   (TEST_MPI=OFF leaves out those that need MPI)
#   make test-page  the chat page in Chromium, which `make test` uses only if it is installed
#   make real-check two trained models from Hugging Face, against transformers
#   make eval-check lm-eval against the server, and against its own transformers back end
#   make client-check     the real Claude Code and Codex, against a local server
#   make fuzz       each parser under libFuzzer, for FUZZ_SECONDS (FUZZ=gguf chooses among them)
#   make lint       formatting, static analysis and the order of the layers
#   make bundle     build/bundle, which runs on a bare machine (TESTS=ON adds the test programs;
#                   MPI=ON, or an earlier `make mpi`, adds gloam-mpi and mpirun)
#   make install    the program, the library, the man page and completions, into PREFIX
#   make package    the same as a tarball and a .deb, in build/package
#   make wheel      the Python package, in build/package
#   make windows    gloam.exe and its zip, in build/windows, on Debian or Ubuntu
#   make windows-check    its tests under Wine; `make windows-quick` has only those of base/os
#   make arm64-check      every small case of the NEON kernels under QEMU, where `make test` has most
#   make vulkan-check     the Vulkan back end on a software device; `make vulkan-quick` is a sample
#   make metal-check      on a Mac, checks and times every Metal kernel
#   make metal-emulator   build/metal-emulator/gloam, whose Metal kernels run on the CPU

BUILD ?= build
PREFIX ?= /usr/local
# sudo's PATH seldom has nvcc, and `sudo make install` must install what `make` built.
CUDA ?= $(if $(shell command -v nvcc || grep -s ^GLOAM_CUDA:BOOL=ON $(BUILD)/CMakeCache.txt),ON,OFF)
TESTS ?= OFF
TEST_MPI ?= ON
MPI ?= $(if $(wildcard $(BUILD)/gloam-mpi),ON,OFF)
JOBS ?= $(shell nproc 2>/dev/null || sysctl -n hw.ncpu)
CMAKE_FLAGS ?=
VENV ?= $(BUILD)/venv
FUZZ ?= gguf safetensors tokenizer calls schema grammar request cache image
FUZZ_SECONDS ?= 600
WINDOWS = $(abspath $(BUILD))/windows
VULKAN ?= AUTO

has_dpkg = $(shell command -v dpkg)
configure = cmake -G Ninja -S . -B $(BUILD) --log-level=WARNING -DGLOAM_CUDA=$(CUDA) \
	-DGLOAM_VULKAN=$(VULKAN) $(CMAKE_FLAGS)
configure_windows = PKG_CONFIG_PATH= \
	cmake -G Ninja -S . -B $(WINDOWS) --log-level=WARNING --toolchain cmake/windows-toolchain.cmake \
	-DCMAKE_PREFIX_PATH=$(WINDOWS)/libraries -DGLOAM_VULKAN=$(VULKAN:AUTO=ON) $(CMAKE_FLAGS) \
	-DGLOAM_CUDA=OFF --no-warn-unused-cli

.PHONY: gloam demo test-programs test test-page real-check eval-check sanitize fuzz lint-tools lint bundle
.PHONY: arm64-check client-check mpi metal-check metal-emulator installed-files install package wheel clean
.PHONY: windows windows-check windows-quick
.PHONY: vulkan-tools vulkan-check vulkan-quick
.NOTPARALLEL:

gloam: vulkan-tools
	@tools/setup.sh build
	@$(configure) >/dev/null
	@cmake --build $(BUILD) -j $(JOBS) --target gloam

mpi: vulkan-tools
	@tools/setup.sh build mpi
	@$(configure) -DGLOAM_MPI=ON >/dev/null
	@cmake --build $(BUILD) -j $(JOBS) --target gloam-mpi

demo: gloam
	$(BUILD)/gloam run demo -p "Tell me a story." -n 200 </dev/null

test-programs: vulkan-tools
	@tools/setup.sh build test $(if $(filter ON,$(TEST_MPI)),mpi)
	@$(configure) -DGLOAM_TESTS=ON -DGLOAM_MPI=$(TEST_MPI) >/dev/null
	@cmake --build $(BUILD) -j $(JOBS)

# Xcode's compiler, where it is installed, lists every error in the kernels and needs no GPU.
metal-check: gloam
	! xcrun metal --version >/dev/null 2>&1 || \
		xcrun metal -std=metal3.0 -fno-fast-math -c $(BUILD)/metal/kernels.metal -o $(BUILD)/metal/kernels.air
	$(BUILD)/gloam check --backend metal
	$(BUILD)/gloam check demo --backend metal
	$(BUILD)/gloam check --time --backend metal

arm64-check:
	@tools/setup.sh build test
	@$(configure) -DGLOAM_TESTS=ON >/dev/null
	@cmake --build $(BUILD) -j $(JOBS) --target arm64_check

vulkan-tools:
	@$(if $(filter OFF,$(VULKAN)),,tools/setup_vulkan.sh)

vulkan-check vulkan-quick:
	@tools/setup_vulkan.sh lavapipe
	@$(MAKE) --no-print-directory test-programs VULKAN=ON
	tools/check_vulkan.sh $(BUILD) $(if $(filter %-quick,$@),quick,full)

metal-emulator:
	@tools/setup.sh build test
	@$(configure) -DGLOAM_TESTS=ON >/dev/null
	@cmake --build $(BUILD) -j $(JOBS) --target metal_emulator_program

test: test-programs $(VENV)/test-tools
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure
	GLOAM=$(abspath $(BUILD))/gloam $(VENV)/bin/pytest -q -n $(JOBS)

test-page: gloam $(VENV)/test-tools
	@tools/setup.sh browser
	GLOAM=$(abspath $(BUILD))/gloam $(VENV)/bin/pytest -q tests/cli/test_page.py \
		--basetemp=$(BUILD)/page

real-check: $(VENV)/real-tools
	@tools/setup.sh build test
	@$(configure) -DGLOAM_TESTS=ON >/dev/null
	@cmake --build $(BUILD) -j $(JOBS) --target gloam test_planted_faults
	HF_HOME="$${HF_HOME:-$(abspath $(BUILD))/hub}" GLOAM=$(abspath $(BUILD))/gloam \
		$(VENV)/bin/pytest -q -s tests/real/test_real_models.py --basetemp=$(BUILD)/real

eval-check: gloam $(VENV)/eval-tools
	HF_HOME="$${HF_HOME:-$(abspath $(BUILD))/hub}" GLOAM=$(abspath $(BUILD))/gloam \
		$(VENV)/bin/pytest -q -s tests/real/test_lm_eval.py --basetemp=$(BUILD)/eval

client-check: gloam $(VENV)/clients-tools
	GLOAM=$(abspath $(BUILD))/gloam $(VENV)/bin/pytest -q -s tests/clients --basetemp=$(BUILD)/clients

sanitize:
	@$(MAKE) --no-print-directory test BUILD=$(BUILD)/sanitize VENV=$(VENV) CUDA=OFF VULKAN=OFF \
		CMAKE_FLAGS="$(CMAKE_FLAGS) -DGLOAM_SANITIZE=ON"

fuzz:
	@tools/setup.sh build test fuzz
	@cmake -G Ninja -S . -B $(BUILD)/fuzz --log-level=WARNING -DCMAKE_C_COMPILER=clang \
		-DGLOAM_CUDA=OFF -DGLOAM_TESTS=ON -DGLOAM_SANITIZE=ON -DGLOAM_FUZZ=ON >/dev/null
	@cmake --build $(BUILD)/fuzz -j $(JOBS) --target fuzzers
	python3 tests/fuzz/seeds.py $(BUILD)/fuzz/tests/fuzz
	cd $(BUILD)/fuzz/tests/fuzz && \
		echo $(FUZZ) | xargs -n 1 -P $(JOBS) "$(CURDIR)/tests/fuzz/run.sh" $(FUZZ_SECONDS)

lint-tools: vulkan-tools $(VENV)/test-tools $(VENV)/lint-tools
	@tools/setup.sh build test lint mpi

lint: lint-tools
	@$(configure) -DGLOAM_TESTS=ON -DGLOAM_MPI=ON >/dev/null
	PATH="$(abspath $(VENV))/bin:$$PATH" tools/lint.sh $(BUILD) $(JOBS)

bundle: $(if $(filter ON,$(TESTS)),test-programs,gloam) $(if $(filter ON,$(MPI)),mpi)
	@tools/setup.sh bundle
	tools/bundle.sh $(BUILD)/bundle $(BUILD)/gloam \
		$(if $(filter ON,$(TESTS)),$$(find $(BUILD)/tests -maxdepth 1 -type f -executable))
	$(if $(filter ON,$(MPI)),tools/bundle_mpi.sh $(BUILD)/bundle $(BUILD)/gloam-mpi)

installed-files: gloam
	@cmake --build $(BUILD) -j $(JOBS) --target installed_files

# The loader finds a library in a system folder only once its cache knows it.
install: installed-files $(if $(filter ON,$(MPI)),mpi)
	DESTDIR="$(DESTDIR)" cmake --install $(BUILD) --prefix "$(PREFIX)"
	$(if $(filter ON,$(MPI)),DESTDIR="$(DESTDIR)" cmake --install $(BUILD) --prefix "$(PREFIX)" --component mpi)
	@[ -n "$(DESTDIR)" ] || [ ! -w /etc/ld.so.cache ] || /sbin/ldconfig

package: installed-files
	@$(if $(has_dpkg),tools/setup.sh package)
	cpack --config $(BUILD)/CPackConfig.cmake -B $(BUILD)/package -G "TGZ$(if $(has_dpkg),;DEB)"

wheel: vulkan-tools
	@tools/setup.sh build python
	@test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	CMAKE_ARGS="-DGLOAM_CUDA=$(CUDA) $(CMAKE_FLAGS)" SKBUILD_BUILD_DIR=$(BUILD)/wheel \
		$(VENV)/bin/pip wheel --disable-pip-version-check --wheel-dir $(BUILD)/package .

windows: vulkan-tools
	@tools/setup.sh build windows
	@tools/windows/libraries.sh $(WINDOWS)/libraries $(JOBS)
	@$(configure_windows) >/dev/null
	@cmake --build $(WINDOWS) -j $(JOBS) --target gloam
	cpack --config $(WINDOWS)/CPackConfig.cmake -B $(WINDOWS)

windows-check: windows $(VENV)/test-tools
	@tools/setup.sh wine lint
	@tools/windows/libraries.sh $(WINDOWS)/libraries $(JOBS) cmocka
	@$(configure_windows) -DGLOAM_TESTS=ON >/dev/null
	@cmake --build $(WINDOWS) -j $(JOBS)
	tools/windows/check.sh $(WINDOWS) $(VENV) $(JOBS)

windows-quick:
	@tools/setup.sh windows wine
	@tools/windows/libraries.sh $(WINDOWS)/libraries $(JOBS) cmocka
	tools/windows/quick.sh $(WINDOWS)

clean:
	rm -rf $(BUILD)

$(VENV)/%-tools: tools/requirements-%.txt
	@tools/setup.sh python
	@test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --no-compile --disable-pip-version-check -r $<
	@touch $@
