#!/bin/sh
# Restores a directory of dependencies from the cache, or builds it and stores it for the next job.
#
#   cached-directory.sh package-lock.json node_modules npm ci
#
# DIGESTFS_STORE names a store, or a mount of one. With a remote, other hosts restore it too, once a
# mount or `digestfs push` has uploaded it. Prints "restored ID" or "built ID".
set -eu

if [ $# -lt 3 ]; then
    echo "usage: $0 LOCKFILE DIRECTORY COMMAND..." >&2
    exit 2
fi
lockfile=$1 directory=$2
shift 2
if [ -e "$directory" ]; then
    echo "$0: $directory exists; remove it first" >&2
    exit 2
fi

# The key covers whatever decides the result: the lockfile, the platform and the command.
locked=$(sha256sum <"$lockfile")
key=$(printf '%s\0' "$locked" "$(uname -sm)" "$directory" "$@" | sha256sum)
ref=directory-${key%% *}

# A ref protects nothing, so a lease keeps the tree while this job needs it. If the job is killed,
# the lease expires by itself.
lease=$(mktemp -u job-XXXXXXXXXXXX)
trap 'digestfs unpin "$lease" 2>/dev/null || true' EXIT

if tree=$(digestfs ref get "$ref") &&
    digestfs pin --ttl 1h "$lease" "$tree" &&
    digestfs get -- "$tree" "$directory"; then
    echo "restored $tree"
    exit
fi

"$@" >&2
if [ ! -d "$directory" ]; then
    echo "$0: $1 did not make $directory" >&2
    exit 1
fi

# A cache that is full or out of reach is no reason to fail a build that worked.
if stored=$(digestfs put --pin "$lease" --ttl 1h -- "$directory") &&
    tree=${stored%% *} &&
    digestfs ref set "$ref" "$tree"; then
    echo "built $tree"
else
    echo "$0: built $directory, but could not cache it" >&2
fi
