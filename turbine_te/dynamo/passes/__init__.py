"""Graph rewrites, one a file. Each changes a `Function` in place."""
