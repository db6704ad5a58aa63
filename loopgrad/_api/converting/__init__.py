"""`convert`: turns the loops in unchanged code into loopgrad's."""
