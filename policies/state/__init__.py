"""Counters, session history and approvals, shared between processes."""
