"""What commands left behind: summaries, runs, and which run or model is current."""
