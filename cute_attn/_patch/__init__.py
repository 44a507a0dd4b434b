"""`patch` and `install`, and what stands in for torch's attention under them."""
