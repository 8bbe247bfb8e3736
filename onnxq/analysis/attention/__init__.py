"""Prove that a piece of graph is an attention, and read its parts. See docs/attention.md."""
