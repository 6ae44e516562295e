"""From a set of images to augmented batches."""
