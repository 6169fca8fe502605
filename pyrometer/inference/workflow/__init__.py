"""What a fit of the user's own model does afterwards: predictions, and ArviZ."""
