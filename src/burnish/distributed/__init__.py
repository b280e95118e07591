"""Several processes as one run. It needs torch alone."""
