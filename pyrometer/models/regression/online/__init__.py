"""The Gaussian posterior by Newton's method, batch after batch: `online`, `update` and their verdict."""
