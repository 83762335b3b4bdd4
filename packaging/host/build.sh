#!/bin/sh
# Builds the host's Debian package. Usage: packaging/host/build.sh PROGRAM FOLDER
set -eu
program=$1 folder=$2
# shellcheck source=/dev/null
. packaging/common.sh
root=${work:?}/vrdma
share=$root/usr/share

install -D --strip "$program" "$root/usr/bin/vrdma"
install -D -m 644 -t "$root/usr/lib/systemd/system" packaging/host/vrdma.socket packaging/host/vrdma.service
install -D -m 644 -t "$root/etc" packaging/host/vrdma.toml
install -D -m 644 packaging/host/apparmor "$root/etc/apparmor.d/abstractions/libvirt-qemu.d/vrdma"
# In the layout of the tree, so that the links hold.
mkdir -p "$share/doc/vrdma"
cp -r README.md docs guest-driver-notes qemu-configs ci "$share/doc/vrdma"
install -D -t "$root/DEBIAN" packaging/host/prerm

mkdir -p "$share/man/man1"
"$program" man-pages "$share/man/man1"
gzip -9n "$share"/man/man1/*
for file in bash-completion/completions/vrdma zsh/vendor-completions/_vrdma fish/vendor_completions.d/vrdma.fish; do
    mkdir -p "$share/${file%/*}"
    "$program" completions "${file%%[-/]*}" >"$share/$file"
done

depends=$(libraries "$root/usr/bin/vrdma" "$root")
pack vrdma "$folder" <<END
Architecture: $(dpkg --print-architecture)
Depends: $depends
Recommends: debian-archive-keyring, e2fsprogs, mmdebstrap, qemu-system-x86 (>= 1:7.2), uidmap
Description: paravirtual RDMA adapter for QEMU guests
 Serves an RDMA adapter to stock QEMU over vhost-user, and boots guests that
 have it. The daemon needs none of the recommended packages; the lab needs all.
END
