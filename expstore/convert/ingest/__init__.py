"""From a source's columns to a store's episodes. Every format's rows get the same rules here.

A format's reader hands what it finds to a `Destination`. Columns of steps go on through `steps`,
which names them, `fitting`, which gives them the store's dtypes, and `layouts`, which decides
where episodes start and end.
"""
