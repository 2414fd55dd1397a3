#!/bin/sh
# Docker Compose, to validate docker-compose.yml. No engine is needed for that.
set -eu
tools="${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}"
[ -x "$tools/bin/docker-compose" ] && exit
micromamba create -q -y -p "$tools/compose" -c conda-forge docker-compose
mkdir -p "$tools/bin"
ln -sf "$tools/compose/bin/docker-compose" "$tools/bin/docker-compose"
