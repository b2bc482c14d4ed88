"""Reading and writing a store's files on each kind of storage. All retrying happens here."""
