#!/bin/sh
# The programs that come from conda-forge.
set -eu
tools=${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}
mkdir -p "$tools/bin"

install() { # package, program
  [ -x "$tools/bin/$2" ] && return
  micromamba create --yes --quiet --prefix "$tools/$1" --channel conda-forge "$1"
  ln -sf "$tools/$1/bin/$2" "$tools/bin/$2"
}

install docker-compose docker-compose # validates docker-compose.yml, which needs no engine
install kubo ipfs                     # the IPFS anchor
install seaweedfs weed                # the S3 anchor
install valkey-server valkey-server   # shared counters and approvals
