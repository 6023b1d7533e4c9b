"""CPU kernels, written as MLIR vector code. One generator serves every instruction set."""
