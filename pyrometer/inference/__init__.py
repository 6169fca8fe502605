"""Problems, methods, fits, and the runner that joins them."""
