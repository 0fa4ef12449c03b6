"""What all estimators share: input checks, fitted attributes and messages."""
