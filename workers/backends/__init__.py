"""The back ends, and the table that chooses one. Each is imported only once it is chosen."""
