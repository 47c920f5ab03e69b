"""What Regatta keeps on disk: versions of the weights, uploads and the saved fleet state."""
