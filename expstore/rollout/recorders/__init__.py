"""What records a Gymnasium Env, a VectorEnv, or a game whose agents take turns.

A step packs its values into bytes and appends them to a `Tape`, which turns many steps at a time
into a block for the write pipeline. A lane is one env of a VectorEnv; `lanes` is None for an Env.
"""
