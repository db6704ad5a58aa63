"""`recompute`, and the ways to give a function a gradient of one's own."""
