"""Policy files, decisions, counters and approvals."""
