"""The largest things a store may hold. Writers refuse more, and readers call more damage."""

MAX_COLUMNS = 4096
MAX_NESTING = 16
MAX_RANK = 16
MAX_ROW_BYTES = 128 * 2**20
MAX_DOCUMENT_BYTES = 64 * 2**20
MAX_BLOCK_BYTES = 2**30
