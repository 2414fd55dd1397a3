#!/bin/sh
# The Open Policy Agent server, built from its Go module.
set -eu
tools="${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}"
[ -x "$tools/bin/opa" ] || GOBIN="$tools/bin" CGO_ENABLED=0 go install github.com/open-policy-agent/opa@v1.23.3
