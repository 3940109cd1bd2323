"""Schemas, grammars and the constraints made of them."""
