"""Runs any stage: the plan, keys derived from arguments, and the reuse of stored entries."""
