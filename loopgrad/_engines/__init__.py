"""The ways to run a loop and its derivatives. They follow the planner's choices."""
