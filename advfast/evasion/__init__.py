"""PGD, APGD and Square, with all state held for each image, so that any can leave the batch."""
