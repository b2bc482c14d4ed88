"""How a ring's contents leave and enter it: files, other processes and stores."""
