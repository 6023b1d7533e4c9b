"""Back ends: each turns a `Program` into files that a stock engine runs."""
