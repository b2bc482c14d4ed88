"""Any pickle as inert data: those of `pickle`, of `torch.save`, and of NumPy's arrays of objects.

Nothing that a pickle names is imported or called. `unpickler` records each call that it asks for,
`values` turns the records into arrays, dicts and lists, and `files` finds the pickle in a file.
"""
