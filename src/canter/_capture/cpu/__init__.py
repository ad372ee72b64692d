"""The back end for the CPU: from a trace to machine code, with no compiler but LLVM's.

`lowering` turns operations into statements, `fusion` joins those into loops, `loops` and `products`
write a kernel for each, `schedule` gives kernels their threads and memory, and `driver` runs them.
"""
