"""What valid data means: Pandera models and Great Expectations suites."""
