"""The public functions: they check their arguments, and turn them into a call of an op."""
