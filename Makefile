# `make demo` and `make test` install the Debian packages that they need, with sudo when not root.

DEMO_PACKAGES := debian-archive-keyring e2fsprogs gcc libc6-dev mmdebstrap qemu-system-x86 uidmap
TEST_PACKAGES := $(DEMO_PACKAGES) bzip2 iproute2 xz-utils zstd
TEST_PACKAGES += ovmf python3-scapy python3-venv shellcheck strace tshark
# On Debian 12 it is a part of QEMU.
TEST_PACKAGES += $(if $(shell grep -s bookworm /etc/os-release),,virtiofsd)

VRDMA := target/release/vrdma
# The tests take the debug build, which checks for overflows and saves building twice.
TESTED := target/debug/vrdma
VENV := target/venv

# Passed to pytest, as in `make test-guest TESTS='-k reboot'`.
TESTS ?=

# For `make soak` and `make soak-wakeups`.
SEED ?= 1
MINUTES ?= 30
ROUND_TRIPS ?= 1000000

.PHONY: build build-tests demo test test-host test-guest test-slow demo-packages test-packages
.PHONY: lint lint-aside lint-host lint-guest lint-kernels soak soak-wakeups

build:
	cargo build --release --locked

# Also makes $(TESTED).
build-tests: test-packages
	cargo test --workspace --locked --no-run

demo: demo-packages build
	$(VRDMA) lab run --share docs/examples -- ./demo-guest.sh

test: test-packages
	$(MAKE) --no-print-directory --jobs 2 test-guest lint-aside
	$(MAKE) --no-print-directory test-host

test-host: test-packages
	cargo test --workspace --locked

test-guest: build-tests $(VENV)/installed
	VRDMA_BIN=$(TESTED) $(VENV)/bin/pytest --numprocesses 2 --dist loadgroup $(TESTS)

# What has no room in `make test`: the largest cases, and the manual's labs.
test-slow: test-packages build $(VENV)/installed
	packaging/install-packages.sh buildah skopeo umoci
	$(VENV)/bin/pytest -m slow $(TESTS)

soak: build $(VENV)/installed
	PYTHONPATH=tests/guest/support $(VENV)/bin/python tests/soak/soak.py --seed $(SEED) --minutes $(MINUTES)

soak-wakeups: demo-packages build
	tests/soak/wakeups.sh $(SEED) $(ROUND_TRIPS)

lint: lint-host lint-guest lint-kernels

# The linters get the time that the guests leave idle.
lint-aside: build-tests $(VENV)/installed
	nice -n 19 $(MAKE) --jobs 1 lint >target/lint.log 2>&1 || { cat target/lint.log; false; }

lint-host: test-packages $(VENV)/installed
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	grep -rlIE '^#!/.*sh$$' --exclude-dir=target --exclude-dir=.git --exclude='*.md' \
		--exclude='*.py' --exclude='*.rs' . | xargs shellcheck
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

lint-guest: build-tests
	$(TESTED) lab build -- tests/lint/driver.sh

# Linux 6.1 and 7.3.
lint-kernels: build-tests
	$(TESTED) lab build -- tests/lint/kernels.sh bookworm trixie-backports

demo-packages:
	packaging/install-packages.sh $(DEMO_PACKAGES)

test-packages:
	packaging/install-packages.sh $(TEST_PACKAGES)

$(VENV)/installed: tests/requirements.txt ci/pytest-vrdma/pyproject.toml | test-packages
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $< --editable ci/pytest-vrdma
	touch $@

# Writes every figure to target/bench.json, and draws the manual's plot. Run nothing beside it.
.PHONY: bench
bench: test-packages build $(VENV)/installed
	$(VENV)/bin/pip install --quiet --requirement tests/bench/requirements.txt
	packaging/install-packages.sh iperf3
	$(VENV)/bin/python tests/bench/measure.py --json target/bench.json
	$(VENV)/bin/python tests/bench/plot.py target/bench.json docs/performance.png

.PHONY: deb guest-packages test-install matrix

# The Debian release of the guests that `guest-packages` builds for.
SUITE ?= trixie

deb: build
	packaging/install-packages.sh binutils dpkg-dev
	packaging/host/build.sh $(VRDMA) target/packages

guest-packages: demo-packages build
	$(VRDMA) lab export --no-disk --suite $(SUITE) target/packages

# These two are too slow for `make test`.
test-install: test-packages deb guest-packages $(VENV)/installed
	packaging/install-packages.sh git libvirt-clients libvirt-daemon libvirt-daemon-driver-qemu man-db
	VRDMA_BIN=$(VRDMA) $(VENV)/bin/pytest tests/guest/slow/check_install.py $(TESTS)

matrix: test-packages build $(VENV)/installed
	packaging/install-packages.sh socat
	VRDMA_BIN=$(VRDMA) $(VENV)/bin/pytest --verbose -rP \
		tests/guest/slow/check_matrix.py tests/guest/slow/check_rdma_cores.py $(TESTS)

# Needs actionlint, which Debian does not have.
.PHONY: lint-ci
lint-ci:
	tests/lint/ci.sh
