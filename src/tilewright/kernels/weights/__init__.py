"""The copies that go with quantised weights: between layouts, into values, and of activations into a weight's order."""
