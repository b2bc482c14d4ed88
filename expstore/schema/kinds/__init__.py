"""A *kind* is a sort of step column, with its own way to be checked, stored, and held in a ring.

To add one, subclass `kind.Kind` in a module here, and list the subclass in `table.KINDS`.
"""
