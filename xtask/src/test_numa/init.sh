#!/bin/busybox sh
# The guest's first process: prepares the machine, runs /jobs.sh and powers off.
/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /proc /sys /dev /tmp /programs /mnt/tmpfs /mnt/ext4 /mnt/large
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo '+memory +cpuset +hugetlb' >/sys/fs/cgroup/cgroup.subtree_control
for node in 0 1; do
  echo 8 >/sys/devices/system/node/node$node/hugepages/hugepages-2048kB/nr_hugepages
done

# Disks appear late and in any order, so each is found by its serial number.
mount_disk() {
  for _ in $(seq 100); do
    serial=$(grep -lw "$1" /sys/block/nvme*/device/serial 2>/dev/null) &&
      mount -t ext4 "/dev/$(echo "$serial" | cut -d/ -f4)" "$2" && return
    sleep 0.2
  done
  echo "cannot mount the disk $1"
  poweroff -f
}
mount_disk programs /programs
mount_disk small /mnt/ext4
mount_disk large /mnt/large
mount -t tmpfs -o size=8m tmpfs /mnt/tmpfs

export MEMORY_GUEST=1 TMPDIR=/mnt/large MEMORY_TEST_LARGE_DISK=/mnt/large
export MEMORY_TEST_SMALL_EXT4=/mnt/ext4 MEMORY_TEST_SMALL_TMPFS=/mnt/tmpfs
export MEMORY_TEST_CGROUP=/sys/fs/cgroup/test

# The host reads the results from the second serial port.
exec 3>/dev/ttyS1
stty raw <&3

# job NAME COMMAND...: runs a command in a fresh cgroup, with empty disks and no page cache.
job() {
  name=$1
  shift
  mkdir $MEMORY_TEST_CGROUP
  kills=$(grep oom_kill /proc/vmstat)
  start=$(date +%s)
  timeout -s KILL 300 sh -c 'echo $$ >$MEMORY_TEST_CGROUP/cgroup.procs && exec "$@"' sh "$@" \
    >/tmp/stdout 2>/tmp/stderr 3>&-
  outcome="exit status $?"
  [ "$kills" = "$(grep oom_kill /proc/vmstat)" ] || outcome="the kernel killed a process"
  if [ "$outcome" = "exit status 0" ]; then
    outcome=ok
  else
    cat /tmp/stdout /tmp/stderr
  fi
  echo "$name ... $outcome ($(($(date +%s) - start)) s)"
  printf '%s\t%s\t%s\n' "$name" "$outcome" "$(tr '\n' ' ' </tmp/stdout)" >&3

  echo 1 >$MEMORY_TEST_CGROUP/cgroup.kill
  until rmdir $MEMORY_TEST_CGROUP 2>/dev/null; do sleep 0.1; done
  rm -rf /mnt/ext4/* /mnt/tmpfs/* /mnt/large/* /mnt/*/.[!.]*
  sync
  echo 1 >/proc/sys/vm/drop_caches
}

. /jobs.sh
# Changing the port's settings waits until all of its output has gone.
stty raw <&3
exec 3>&-
poweroff -f
