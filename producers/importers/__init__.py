"""Readers for conversations that were recorded elsewhere."""
