"""What every export shares: the steps to write, and a target that appears whole or not at all."""
