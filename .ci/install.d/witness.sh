#!/bin/sh
# litewitness, which the witness anchor is tested against. It keeps its key in an ssh-agent.
set -eu
tools=${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}

command -v ssh-agent >/dev/null || { apt-get update -qq && apt-get install -y -qq openssh-client; }
for program in litewitness witnessctl; do
  [ -x "$tools/bin/$program" ] || GOBIN="$tools/bin" go install "filippo.io/torchwood/cmd/$program@v0.6.1"
done
