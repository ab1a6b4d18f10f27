"""The linear model and the trees, which read one sparse row of features for each landmark."""
