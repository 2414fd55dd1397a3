"""The core that checks, audits and seals events, and its two drivers."""
