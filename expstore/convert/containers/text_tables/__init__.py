"""CSV and TSV files, as people, spreadsheets and loggers save them.

`delimited` splits a file into rows, and `typed_rows` gives their cells the types that
`column_types` finds. `csv_output` writes a table.
"""
