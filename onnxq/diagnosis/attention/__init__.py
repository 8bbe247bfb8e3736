"""Attention's part of the case list: its inputs, its cases, and how they are judged."""
