"""A problem's density for many chains at once: the search for its modes, and the checks on it."""
