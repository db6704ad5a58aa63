"""Has a gradient make again what it would otherwise keep."""
