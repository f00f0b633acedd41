"""Schedules turn a nest into a kernel. These modules serve those for CPUs and for GPUs alike."""
