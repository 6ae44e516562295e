"""The trial of augmentations with a linear probe, before anything is trained."""
