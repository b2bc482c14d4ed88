"""The compiled paths into and out of a ring.

They move bytes by tables, so one compilation serves every schema and is cached on disk. They
release the GIL, and use no thread pool, which would not survive a fork. Nothing here checks
bounds: callers hold the ring's lock and pass addresses that they own.
"""
