"""The write-ahead files between an agent and the pipeline."""
