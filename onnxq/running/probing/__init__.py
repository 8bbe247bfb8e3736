"""Look inside a running model, and measure errors. Calibration and comparison both build on it."""
