#!/bin/sh
# A Valkey server, for the tests of shared counters and approvals.
set -eu
tools="${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}"
[ -x "$tools/bin/valkey-server" ] && exit
micromamba create -q -y -p "$tools/valkey" -c conda-forge valkey-server
mkdir -p "$tools/bin"
ln -sf "$tools/valkey/bin/valkey-server" "$tools/bin/valkey-server"
