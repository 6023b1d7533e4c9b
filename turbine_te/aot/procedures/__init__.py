"""Traces the procedures of a `CompiledModule`, each as the `forward` of a module made for it."""
