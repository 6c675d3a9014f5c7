from small_tiles import small_tiles  # noqa: F401, a fixture
