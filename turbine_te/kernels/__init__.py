"""Generators of the tuned kernels that back ends embed in their artifacts."""
