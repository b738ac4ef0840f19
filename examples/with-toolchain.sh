#!/bin/sh
# Runs a command with a toolchain from the cache, without copying or unpacking it.
#
#   digestfs put --ref gcc-14 /opt/gcc-14
#   with-toolchain.sh "$(digestfs ref get gcc-14)" make
#
# The tree is mounted for as long as the command runs, so nothing in it can be evicted. Its bin/
# leads PATH, and TOOLCHAIN names its root. This needs access to the store itself. Users of a shared
# mount run `digestfs hold trees/HEX -- COMMAND`, and find the tree at MNT/trees/HEX.
set -eu

if [ $# -lt 2 ]; then
    echo "usage: $0 TREE COMMAND..." >&2
    exit 2
fi
tree=$1
shift

root=$(mktemp -d)
trap 'rmdir "$root"' EXIT
digestfs mount --tree "$tree" "$root"
trap 'digestfs unmount "$root" && rmdir "$root"' EXIT
# A signal would otherwise end the shell without running that.
trap 'exit 1' HUP INT TERM

TOOLCHAIN=$root PATH=$root/bin:$PATH env -- "$@"
