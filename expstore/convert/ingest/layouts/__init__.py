"""Where the episodes in a source's rows begin, and which observation each action belongs to.

A `layout` answers both. `evidence`, with `edges` and `lanes`, counts what the rows show, and
`choosing` starts the import again if they show another layout than it presumed. `flags`,
`trajectories` and `alignment` then make episodes of steps by it.
"""
