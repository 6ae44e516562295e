"""Images: finding them, splitting them and turning them into batches."""
