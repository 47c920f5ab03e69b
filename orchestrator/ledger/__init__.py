"""Everything that Regatta keeps in Redis. lua/keys.lua lists the keys; each transition is one atomic script call."""
