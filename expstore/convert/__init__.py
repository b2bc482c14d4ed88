"""Importing and exporting.

An import lists a source's files (`sources`), finds the format of each (`probe`, `detection`), reads
those that are new (`incremental`) into rows (`containers`, `formats`, `ingest`), and commits them
(`committing`). An export gives the steps to a format, and publishes what that writes (`export`).
"""
