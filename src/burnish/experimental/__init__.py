"""The paths under which TRL keeps its newer methods, or once did. Here they are as stable as the others."""
