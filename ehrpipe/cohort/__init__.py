"""Who is predicted for and when, and what happened to them afterwards."""
