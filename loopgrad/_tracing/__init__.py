"""Turns a body into a pure step: tensors in, tensors out, with derivatives that are steps too."""
