"""Reading tables and field formats, encoding columns, splitting rows."""
