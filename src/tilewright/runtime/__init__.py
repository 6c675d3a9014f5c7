"""From any call to its launch: an `Op` says what it computes, and the dispatcher keeps that ready by its signature."""
