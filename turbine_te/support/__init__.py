"""Aids for finding faults."""
