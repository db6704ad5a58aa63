"""The two ways to run a loop and its derivatives: for independent steps, and for dependent ones."""
