"""The kernel IR: loops, vectors and buffers, between the schedules and the targets."""
