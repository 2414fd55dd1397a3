"""Thin layers between agent frameworks and the Guard."""
