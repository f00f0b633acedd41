"""Lowering stages to loop nests over flat buffers, and giving those their memory."""
