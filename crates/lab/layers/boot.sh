#!/bin/sh
# What makes the root boot: the initramfs, the start-up scripts, the agent, the lab's module
# and ssh's keys.
set -eu
cd /mnt/input
release=$(cat /boot/lab/release)

gcc -O2 -Wall -Wextra -o /usr/local/sbin/lab-agent agent.c calls.c port.c
gcc -O2 -Wall -Wextra -o /usr/local/sbin/lab-settings settings.c port.c
gcc -O2 -Wall -Wextra -static -o /usr/local/bin/vrdma vrdma.c
gcc -O2 -Wall -Wextra -static -o /usr/local/sbin/lab-enter enter.c
mkdir /tmp/module
cp Kbuild lab_guest.c /tmp/module
make -s -C "$KDIR" M=/tmp/module modules
objcopy --strip-debug --remove-section=.BTF /tmp/module/lab_guest.ko /usr/local/lib/lab_guest.ko
install lab-container lab-crash lab-init lab-listening lab-network lab-share /usr/local/sbin
for action in reboot poweroff; do
    printf '#!/bin/sh\nsync\nexec busybox %s -f\n' "$action" >"/usr/local/sbin/$action"
    chmod +x "/usr/local/sbin/$action"
done
mkdir -p /share

# These keys open nothing but lab guests, which only their own network can reach.
install -d -m 700 /root/.ssh
ssh-keygen -q -t ed25519 -N '' -C lab -f /root/.ssh/id_ed25519
cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
cat >/etc/ssh/ssh_config.d/lab.conf <<END
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
KexAlgorithms curve25519-sha256
END
cat >/etc/ssh/sshd_config.d/lab.conf <<END
HostKey /etc/ssh/ssh_host_ed25519_key
UsePAM no
PermitUserEnvironment yes
PasswordAuthentication no
END

mkdir /tmp/initramfs
cd /tmp/initramfs
mkdir bin dev layers modules proc root sys
cp /usr/bin/busybox bin
install /mnt/input/initramfs-init init
modprobe -S "$release" --show-depends -a virtio_pci virtio_blk virtio_console ext4 overlay |
    awk '$1 == "insmod" && !seen[$2]++ { printf "%s modules/%02d.ko\n", $2, n++ }' |
    xargs -r -L 1 objcopy --strip-debug --remove-section=.BTF
find . | cpio --quiet -o -H newc >/boot/lab/initramfs
