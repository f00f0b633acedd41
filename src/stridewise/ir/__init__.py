"""The first three forms (program, stages and nests), with their verifiers and their meaning."""
