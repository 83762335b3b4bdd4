# SPDX-License-Identifier: GPL-2.0 OR BSD-3-Clause
#
# Builds the provider for the installed libibverbs. Providers use its private headers, so this needs the source of
# that same version of rdma-core, configured by cmake, with the target kern-abi built:
#
#   make RDMA_CORE_SRC=DIR RDMA_CORE_BUILD=DIR [O=DIR] [install [DESTDIR=DIR]]

O ?= build
RDMA_CORE_BUILD ?= $(RDMA_CORE_SRC)/build
SYSCONFDIR ?= /etc
PROVIDERDIR ?= $(dir $(realpath $(shell $(CC) -print-file-name=libibverbs.so)))libibverbs
CFLAGS ?= -O2 -g

config := $(RDMA_CORE_BUILD)/include/config.h

ifneq ($(MAKECMDGOALS),clean)
ifeq ($(wildcard $(config)),)
$(error $(config) is missing; set RDMA_CORE_SRC to rdma-core's source and RDMA_CORE_BUILD to its cmake build folder)
endif
suffix := $(shell sed -n 's/^.define IBVERBS_PABI_VERSION \([0-9]*\).*/-rdmav\1.so/p' $(config))
includes := -std=gnu11 -I../include -isystem $(RDMA_CORE_BUILD)/include
probes := $(foreach probe,$(wildcard probes/*.c),$(shell $(CC) $(includes) -Werror -fsyntax-only $(probe) \
	2>/dev/null && echo -DHAVE_$(basename $(notdir $(probe)))))
endif

comma := ,
library := $(O)/libvrdma$(suffix)
objects := $(patsubst %.c,$(O)/%.o,$(wildcard *.c))
warnings := -Wall -Wextra -Wno-unused-parameter -Wno-missing-field-initializers -Wmissing-prototypes -Wshadow
# The loops over a request's few SGEs must stay loops: under emulation, calls and vector code are slower.
tuning := -fno-tree-loop-distribute-patterns -fno-tree-vectorize -fno-plt

$(library): $(objects)
	$(CC) -shared -Wl,--no-undefined $(LDFLAGS) -o $@ $^ -libverbs \
		$(if $(filter -DHAVE_BACKTRACE,$(probes)),-lbacktrace -Wl$(comma)--exclude-libs=libbacktrace.a)

$(O)/%.o: %.c $(wildcard *.h ../include/*.h) $(config)
	@mkdir -p $(O)
	$(CC) $(includes) $(probes) $(warnings) $(tuning) -fPIC -fvisibility=hidden $(CPPFLAGS) $(CFLAGS) -c -o $@ $<

install: $(library)
	install -D -m 644 -t $(DESTDIR)$(PROVIDERDIR) $(library)
	install -D -m 644 -t $(DESTDIR)$(SYSCONFDIR)/libibverbs.d vrdma.driver

clean:
	$(RM) $(objects) $(O)/libvrdma*.so

.PHONY: install clean
