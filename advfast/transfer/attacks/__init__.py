"""What makes adversarial images: trained runs, iterative methods and controls."""
