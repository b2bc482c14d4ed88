"""From a source's columns to a store's episodes. Every format's rows get the same rules here."""
