"""A differential fuzzer: seeded random graphs, compiled and compared with eager."""
