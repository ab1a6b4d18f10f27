"""A summary in words and pictures: the HTML report, Markdown, the model card and notebooks."""
