"""The families of model, and `scoring.Scorer`, which holds a trained one."""
