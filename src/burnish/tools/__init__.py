"""Looking at runs and models: verify, data, diff and reports."""
