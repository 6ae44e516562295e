"""Programs that run an exported file as `search predict` runs its model."""
