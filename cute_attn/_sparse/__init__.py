"""`SparseMask`, and the ways to make one."""
