"""The generator: from clean images to adversarial ones within a budget."""
