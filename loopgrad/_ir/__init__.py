"""Programs as plain data, what is known about each op, and analyses of programs."""
