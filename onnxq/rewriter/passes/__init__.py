"""Carry out a plan: each pass decides where nodes go, and asks the target which nodes."""
