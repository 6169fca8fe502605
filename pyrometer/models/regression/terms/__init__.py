"""The terms of the linear predictor: curves, surfaces and effects, and how they are selected."""
