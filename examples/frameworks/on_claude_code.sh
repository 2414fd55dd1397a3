#!/bin/sh
# Sends the hook two events as Claude Code would. It refuses the first and lets the second pass.
# To install it: execproof hook settings --policies coding.yaml
set -eu
policies="$(dirname "$0")/coding.yaml"

hook() { # event, file
  execproof hook claude-code --policies "$policies" <<JSON
{"hook_event_name": "$1", "session_id": "example", "cwd": "/srv/shop", "tool_use_id": "toolu_1",
 "tool_name": "Write", "tool_input": {"file_path": "$2", "content": "hello"}, "tool_response": {}}
JSON
}

hook PreToolUse /etc/hosts
hook PreToolUse /srv/shop/notes.txt
hook PostToolUse /srv/shop/notes.txt
