#!/bin/sh
# Unpacks source packages of this system's Debian or Ubuntu release, which apt verifies, into
# FOLDER/NAME. The system's own lists of packages stay as they are.
# Usage: sources.sh FOLDER NAME...
set -eu
mkdir -p "$1" && cd "$1" && shift

private_apt() {
    apt-get -qq -o Dir::Etc::SourceList="$PWD/.apt/sources.list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::State::Lists="$PWD/.apt/lists" -o Dir::Cache="$PWD/.apt" \
        -o APT::Sandbox::User=root "$@"
}

if [ ! -e .apt/updated ]; then
    mkdir -p .apt/lists/partial
    # shellcheck disable=SC2016 # apt expands these
    apt-get indextargets --no-release-info --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
        'Identifier: Packages' | grep -E '/(debian|ubuntu)/ ' | sort -u >.apt/sources.list
    private_apt update --error-on=any
    touch .apt/updated
fi
for name; do
    [ ! -d "$name" ] || continue
    private_apt source --download-only --only-source "$name" >/dev/null
    rm -rf .unpacked
    dpkg-source -q --no-check --no-copy -x "$name"_*.dsc .unpacked
    mv .unpacked "$name"
    rm "$name"_*
done
