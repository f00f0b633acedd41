"""From LLVM IR to object code, and from object code to functions in this process."""
