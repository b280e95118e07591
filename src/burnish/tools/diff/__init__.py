"""What a fine-tune changed."""
