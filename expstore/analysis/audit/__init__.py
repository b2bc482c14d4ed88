"""Looking for the mistakes that spoil a dataset."""
