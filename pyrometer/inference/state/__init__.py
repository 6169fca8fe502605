"""Keeping a fit apart from what the user holds: devices, later changes and other threads."""
