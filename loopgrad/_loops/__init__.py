"""The two engines, for independent and for dependent steps, and the four loops built on them."""
