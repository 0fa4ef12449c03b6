"""The forms in which a method sees its table."""
