"""The public functions. They check their arguments, trace the body and choose a plan."""
