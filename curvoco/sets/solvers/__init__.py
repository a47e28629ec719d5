"""The searches behind the sets. Each runs until it has converged, or else gives NaN."""
