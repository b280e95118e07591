"""The public classes: each builds a method and hands it to the loop."""
