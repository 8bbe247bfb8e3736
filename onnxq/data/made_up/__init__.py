"""Inputs that suit a model, for when the user gives none. They are the same on every run."""
