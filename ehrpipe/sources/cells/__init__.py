"""From a cell as it was saved to the text, time, code or result that it means."""
