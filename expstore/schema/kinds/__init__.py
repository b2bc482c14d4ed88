"""The kinds of step column. `table.py` lists them, and `kind.py` says what each must know."""
