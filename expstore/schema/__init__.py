"""What steps and episodes are made of, with no knowledge of files.

Each of these terms is defined in the module named: path and flat name (`nesting`), column and flag
(`columns`), kind (`kinds`), block and run (`block`), stream (`streams`), tag and facts
(`episodes`), and successor, final observation and jump (`successors`).
"""
