"""The inner workings of the methods."""
