"""Keys that do not lie in order: finds a form that an operator reads, or restates the request."""
