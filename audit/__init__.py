"""Reading the store: queries, proofs, verification and backtests."""
