"""Captures models as a `Program` of pure graphs, and rewrites those graphs. It knows no target."""
