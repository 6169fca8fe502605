"""Every scenario, method and call, timed at two sizes."""
