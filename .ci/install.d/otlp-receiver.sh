#!/bin/sh
# The OpenTelemetry Collector's OTLP receiver, which the log export is tested against.
set -eu
tools=${EXECPROOF_TOOLS:-$HOME/.cache/execproof-tools}
cd "$(dirname "$0")/../../tests/peers/otlplogs"
[ -x "$tools/bin/otlplogs" ] || CGO_ENABLED=0 go build -o "$tools/bin/otlplogs" .
