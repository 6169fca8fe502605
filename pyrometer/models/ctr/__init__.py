"""Click-through: logistic regression with effects for each user."""
