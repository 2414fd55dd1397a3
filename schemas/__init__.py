"""Formats that every part shares: events, log entries, keys, settings and their wire form."""
