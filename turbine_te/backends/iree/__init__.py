"""The IREE back end: a `Program` becomes MLIR, and then a `.vmfb` file."""
