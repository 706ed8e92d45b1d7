#!/bin/sh
# The first process of a node, in namespaces of its own. It builds the node's root, and becomes systemd.
set -eu
folder=$1 layers=$2 name=$3
root=$folder/root

fresh() { # type, place, options
  mkdir -p "$root$2"
  mount -t "$1" -o "${3:-rw}" "$1" "$root$2"
}
bound() { # source, place
  mkdir -p "$1" "$root$2"
  mount --bind "$1" "$root$2"
}

hostname "$name"
mount --make-rprivate /
mkdir -p "$folder/changes" "$folder/work"
fresh overlay "" "lowerdir=$layers,upperdir=$folder/changes,workdir=$folder/work"
# Containers are overlays themselves, and cannot lie on another.
bound "$folder/containerd" /var/lib/containerd
bound "$folder/kubelet" /var/lib/kubelet
fresh proc /proc
fresh sysfs /sys ro
fresh bpf /sys/fs/bpf
fresh tmpfs /run mode=755

# The node gets no real device. The kubelet insists on a kernel log, and systemd on a console.
fresh tmpfs /dev mode=755
fresh devpts /dev/pts newinstance,ptmxmode=666
mkdir "$root/dev/shm"
for device in full null random tty urandom zero; do cp -a "/dev/$device" "$root/dev"; done
cp -a /dev/null "$root/dev/console"
ln -s null "$root/dev/kmsg"
ln -s pts/ptmx "$root/dev/ptmx"

# These settings belong to the whole machine, so the node reads and writes plain copies of them.
mkdir "$root/run/sysctl"
for group in fs kernel vm; do
  cp -r "/proc/sys/$group" "$root/run/sysctl" 2>/dev/null || true
  bound "$root/run/sysctl/$group" "/proc/sys/$group"
done
printf %s "$(cat /proc/sys/kernel/random/uuid)" >"$root/proc/sys/kernel/random/boot_id"

# In its cgroup namespace the node sees only its own branch, so Cilium's socket programs attach to no more.
fresh tmpfs /sys/fs/cgroup mode=755
cut -d: -f2 /proc/self/cgroup | while read -r controller; do
  case $controller in
    "") fresh cgroup2 /sys/fs/cgroup/unified ;;
    name=*) fresh cgroup "/sys/fs/cgroup/${controller#name=}" "none,$controller" ;;
    *) fresh cgroup "/sys/fs/cgroup/$controller" "$controller" ;;
  esac
done

# The lab sends a line once the node's network is there.
read -r _
cd "$root"
pivot_root . mnt
umount --lazy /mnt
mount --make-rshared /
exec env -i container=lab /lib/systemd/systemd </dev/null
