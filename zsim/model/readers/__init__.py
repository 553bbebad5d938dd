"""Every form in which a user can give a model."""
