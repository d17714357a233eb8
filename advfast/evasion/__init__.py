"""PGD, APGD, FAB and Square, with all state held for each image, so that any can leave a batch."""
