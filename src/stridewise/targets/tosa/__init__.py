"""TOSA 1.0: a graph of whole-tensor ops, made from stages that have not been fused."""
