"""What is learnt from a store's contents: audits, the HTML report, and statistics of scores."""
