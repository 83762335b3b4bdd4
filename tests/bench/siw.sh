#!/bin/sh
# Builds siw, the kernel's software iWARP, from Debian's source of the guests' kernel.
# Usage: vrdma lab build -- tests/bench/siw.sh FOLDER
set -eu
version=$(sed -n 's/^.define LINUX_VERSION_\(MAJOR\|PATCHLEVEL\) //p' \
    "$KDIR/include/generated/uapi/linux/version.h" | paste -sd .)
mkdir -p "$1"
target=$(realpath "$1")
cd /tmp
apt-get -qq -o APT::Sandbox::User=root update --error-on=any
apt-get -qq -o APT::Sandbox::User=root download "linux-source-$version"
dpkg-deb --fsys-tarfile linux-source-*.deb | tar -xO --wildcards '*/linux-source-*.tar.xz' |
    tar -xJ --strip-components=4 --wildcards '*/drivers/infiniband/sw/siw'
make -s -C "$KDIR" M=/tmp/siw -j "$(nproc)" CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
cp siw/siw.ko "$target"
