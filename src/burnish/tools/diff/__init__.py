"""`burnish diff`: what a fine-tune changed."""
