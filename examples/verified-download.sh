#!/bin/sh
# Downloads a file unless the cache has it, lets the mount check it, and prints its path there.
#
#   tar -xf "$(verified-download.sh /run/digestfs/mnt SHA256 https://example.org/source.tar.gz)"
set -eu

if [ $# -ne 3 ]; then
    echo "usage: $0 MNT SHA256 URL" >&2
    exit 2
fi
mount=$1 digest=$2 url=$3
# A plain directory would take the file and check nothing.
if [ "$(findmnt --noheadings --output FSTYPE --mountpoint "$mount" | tail -n 1)" != fuse.digestfs ]; then
    echo "$0: $mount is not a digestfs mount" >&2
    exit 2
fi
if [ ${#digest} -ne 64 ] || [ -n "$(printf %s "$digest" | tr -d 0-9a-f)" ]; then
    echo "$0: $digest is not a SHA-256; give 64 lower-case hex digits" >&2
    exit 2
fi
object=$mount/by-digest/$digest

if [ ! -e "$object" ]; then
    # The rename out of staging/ gives the verdict, so it does not matter how curl treats close(2).
    scratch=$(mktemp "$mount/staging/download.XXXXXXXX")
    trap 'rm -f "$scratch"' EXIT
    curl --fail --silent --show-error --location --output "$scratch" --url "$url"
    if ! mv -f "$scratch" "$object"; then
        echo "$0: the mount refused $url as $digest; \"Bad message\" means that it has another digest" >&2
        exit 1
    fi
fi
echo "$object"
