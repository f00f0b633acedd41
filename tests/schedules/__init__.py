"""Each kind of kernel, against eager."""
