"""`approximation_error` and its estimators."""
