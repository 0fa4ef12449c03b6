"""What the estimators of one family share."""
