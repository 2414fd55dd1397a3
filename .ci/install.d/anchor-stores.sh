#!/bin/sh
# Kubo and SeaweedFS, which the IPFS and S3 anchors are tested against.
set -eu
tools=${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}
mkdir -p "$tools/bin"

install() { # conda-forge package, program
  [ -x "$tools/bin/$2" ] && return
  micromamba create --yes --quiet --prefix "$tools/$1" --channel conda-forge "$1"
  ln -sf "$tools/$1/bin/$2" "$tools/bin/$2"
}

install kubo ipfs
install seaweedfs weed
