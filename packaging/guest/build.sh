#!/bin/sh
# Builds the guests' Debian packages and their source bundle.
# Usage: vrdma lab build -- packaging/guest/build.sh FOLDER
set -eu
folder=$1
# shellcheck source=/dev/null
. packaging/common.sh
name=vrdma-guest-${version:?}
bundle=${work:?}/$name

# fill_in MODE FILE FOLDER
fill_in() {
    sed "s/@VERSION@/$version/g" "packaging/guest/$2" | install -D -m "$1" /dev/stdin "$3/$2"
}

mkdir -p "$bundle" "$folder"
tar -c -C guest --exclude-vcs-ignores --exclude=build . | tar -x -C "$bundle" --no-same-owner
cp LICENSE-BSD-3-Clause LICENSE-GPL-2.0 docs/guests.md packaging/guest/Makefile packaging/guest/*.rules "$bundle"
fill_in 644 dkms.conf "$bundle"
tar -czf "$folder/$name.tar.gz" -C "$work" --sort=name "$name"

root=$work/vrdma-dkms
mkdir -p "$root/usr/src/vrdma-$version"
cp -r "$bundle/dkms.conf" "$bundle/include" "$bundle/kernel" "$root/usr/src/vrdma-$version"
install -D -m 644 -t "$root/usr/lib/udev/rules.d" "$bundle"/*.rules
fill_in 755 postinst "$root/DEBIAN"
fill_in 755 prerm "$root/DEBIAN"
pack vrdma-dkms "$folder" <<END
Architecture: all
Depends: dkms, iproute2
Recommends: linux-headers-generic
Suggests: vrdma-provider
Breaks: vrdma-provider (<< $version)
Description: kernel driver for the vrdma paravirtual RDMA adapter
 For QEMU guests. DKMS builds it for each kernel whose headers are installed.
END

if [ ! -d "$RDMA_CORE_SRC" ]; then
    echo "This release's rdma-core is too old for vrdma-provider. Its programs use the stock provider."
    exit
fi

root=$work/vrdma-provider
make -s -j "$(nproc)" -C "$bundle/provider" install DESTDIR="$root"
library=$(find "$root" -name 'libvrdma-*.so')
strip --strip-unneeded "$library"
depends=$(libraries "$library" "$root")
# Providers use libibverbs' private interface, which any release of rdma-core may change.
release=$(dpkg-query -W -f '${source:Upstream-Version}' libibverbs1)
release=${release%%.*}
pack vrdma-provider "$folder" <<END
Architecture: $(dpkg --print-architecture)
Depends: $depends, libibverbs1 (>= $release), libibverbs1 (<< $((release + 1))~)
Breaks: vrdma-dkms (<< $version)
Description: libibverbs provider for the vrdma paravirtual RDMA adapter
 For QEMU guests and their containers. Built for rdma-core $release.
END
