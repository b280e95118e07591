"""The paths under which TRL keeps ORPO and online DPO. Here they are as stable as the other methods."""
