"""The tensor IR: programs, the table of named ops, their verifier and their meaning."""
