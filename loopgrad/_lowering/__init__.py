"""Other ways to write a step's ops, which mean the same and run better."""
