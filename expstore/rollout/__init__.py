"""Recording envs, and running them."""

from expstore.errors import require

require("gymnasium", extra="gym")
