"""The one way for a test to do without an outside tool."""

import os

import pytest


def lacking(reason):
    """Skips the test; but CI must not pass by skipping."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def need(present, what):
    """Returns `present` if it is there."""
    return present or lacking(f"needs {what}")
