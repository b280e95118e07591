"""All that knows files and columns."""
