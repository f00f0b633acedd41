"""`hf.accelerate` against eager, on a tiny model of each architecture in `transformers`."""
