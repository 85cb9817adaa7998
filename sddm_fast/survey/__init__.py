"""What a survey telescope recorded, and how to hold a result to it."""
