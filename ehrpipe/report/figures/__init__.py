"""The figures, as SVG. A caption gives the main numbers, for all readers."""
