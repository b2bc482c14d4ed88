"""Envs of other libraries than Gymnasium, with a module for each that `table.py` lists.

A module shows such an env as a Gymnasium env, its *bridge*, for the usual recorders and jobs.
`record` hands the recorder back inside a `ForeignRecorder` that is an env of the user's library.
"""
