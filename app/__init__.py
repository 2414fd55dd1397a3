"""Stop an AI agent's forbidden tool calls, record every step, and prove the record."""
