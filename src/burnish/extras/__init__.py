"""The paths of `trl.extras`, for scripts that import from there."""
