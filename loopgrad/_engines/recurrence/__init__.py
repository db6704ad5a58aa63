"""The engine for dependent steps. It stores some carries, and recomputes the rest from them."""
