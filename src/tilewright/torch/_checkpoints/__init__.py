"""Published checkpoints. Each format has a module, as `layouts.Layout` describes it."""
