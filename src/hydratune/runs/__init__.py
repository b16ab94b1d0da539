"""What a run stores, and how far a stored run is trusted."""
