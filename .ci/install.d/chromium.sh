#!/bin/sh
# Debian's Chromium, which Playwright drives in the dashboard's tests.
set -eu
command -v chromium > /dev/null && exit
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium fonts-dejavu-core
