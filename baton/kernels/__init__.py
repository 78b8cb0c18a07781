"""One folder for each operator, with the same file names in each.

`__init__.py` has the entry point, which runs `triton_kernel.py` on a GPU and `reference.py` (plain torch) elsewhere.
`hopper*.py` is a faster variant in Gluon, and `operands.py` has the types and constants that they all share.
"""
