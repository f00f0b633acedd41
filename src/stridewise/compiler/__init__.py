"""The order of the passes, and the options that steer them."""
