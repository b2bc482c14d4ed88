"""The outside formats. Each declares a `declaration.Format`, which `registry` lists."""
