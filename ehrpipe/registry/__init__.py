"""Which model is current: the runs of a folder, their promotions and their zips."""
