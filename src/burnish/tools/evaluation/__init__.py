"""`burnish eval`, which scores models on the same rows."""
