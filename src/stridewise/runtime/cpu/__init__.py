"""Running a plan on this machine's processor."""
