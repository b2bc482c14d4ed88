"""D4RL's flat arrays of steps, in HDF5 or npz."""
